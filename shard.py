"""The same as `p2p shard`."""

import sys

from p2p.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["shard", *sys.argv[1:]]))
