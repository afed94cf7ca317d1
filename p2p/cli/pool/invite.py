"""`p2p pool invite`"""

import argparse
import logging

from p2p.cli.pool import add_pool_flag, home_from

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--new", action="store_true", help="revoke the old one; members stay")
    add_pool_flag(parser)


def run(args: argparse.Namespace) -> None:
    home = home_from(args)
    record = home.led()
    if args.new:
        with home.editing() as record:
            record.revoke_invitation()
        record.write_invitation()
        log.info("the old invitation is revoked. Those who have joined stay.")
    print(record.invitation)
