"""`p2p srun`: run a command once on each node of this SLURM job."""

import argparse

from p2p.deploy.cluster import step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--node", help="run it on this node alone, beside any other steps")
    parser.add_argument("words", nargs="+", metavar="COMMAND", help="put -- before it")


def run(args: argparse.Namespace) -> None:
    step.run(args.words, args.node)
