"""`p2p join`: offer this machine to a pool."""

import argparse

from setproctitle import setproctitle

from p2p import logs
from p2p.cli import flags
from p2p.engine import launch
from p2p.errors import P2PError
from p2p.transport import invitation

_OFFER = ("invite_file", "memory", "name", "download_dir", "cache_size")
_ENGINE = ("tensor_parallel_size", "trust_remote_code", "enforce_eager", "log_level")
_NETWORK = (
    *("advertise", "iroh_port", "iroh_relay", "relay_ca", "relay_address", "interface", "key_file"),
    *("rejoin_timeout", "silence_timeout", "step_timeout", "load_timeout"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Ctrl-C hands this machine's layers over, and then leaves."
    parser.add_argument(
        "invitation", nargs="*", metavar="INVITATION", help="as the leader printed it"
    )
    for title, names in (("offer", _OFFER), ("network", _NETWORK), ("engine", _ENGINE)):
        group = parser.add_argument_group(title)
        for name in names:
            flags.add_flag(group, name)
    flags.add_other_settings(group)


def run(args: argparse.Namespace) -> None:
    settings = flags.settings_from(args)
    logs.configure(settings.log_level)
    if args.invitation:
        setproctitle("p2p join")  # Any user can read a command line.
        found = invitation.parse("".join(args.invitation))
    elif settings.invite_file:
        found = invitation.read(settings.invite_file)
    else:
        raise P2PError("give the invitation that the leader printed, or --invite-file FILE.")
    launch.join(settings, found)
