"""These tests run the CPU plugin in this process, so any GPU is hidden before vLLM loads."""

import os

from p2p.cpu import prepare_environment

os.environ["CUDA_VISIBLE_DEVICES"] = ""
prepare_environment()
