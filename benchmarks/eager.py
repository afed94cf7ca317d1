"""`p2p ...` whose auditor gets its share of the CPU, for waiting on it on a busy machine."""

from p2p.cli.main import program
from p2p.engine import worker_main

if __name__ == "__main__":
    worker_main.give_way = lambda: None
    program()
