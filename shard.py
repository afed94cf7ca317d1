"""The same as `p2p shard`."""

import sys

from p2p.cli.main import program

if __name__ == "__main__":
    program(["shard", *sys.argv[1:]])
