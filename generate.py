"""The same as `p2p generate`."""

import sys

from p2p.cli.main import program

if __name__ == "__main__":
    program(["generate", *sys.argv[1:]])
