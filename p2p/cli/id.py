"""`p2p id`: the id and ticket that this machine's stage will have."""

import argparse
import logging

from p2p import logs
from p2p.cli import flags
from p2p.settings import load_settings
from p2p.transport.presence import lasting_identity

log = logging.getLogger(__name__)

_SETTINGS = (
    *("rank", "world_size", "iroh_peer_id", "iroh_seed", "iroh_port", "iroh_relay"),
    *("relay_ca", "relay_address", "key_file", "interface"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Give the settings that the stage will run with. Each rank has its own key."
    add = parser.add_argument
    add("--only", choices=["id", "ticket"], help="print that value alone, for scripts")
    for name in _SETTINGS:
        flags.add_flag(parser, name)
    add("--config", metavar="FILE", help="a YAML or JSON file of settings")


def run(args: argparse.Namespace) -> None:
    settings = load_settings(vars(args), args.config)
    logs.configure(settings.log_level)
    if "world_size" not in settings.model_fields_set:
        settings = settings.model_copy(update={"world_size": max(2, settings.rank + 1)})
    options = settings.link_options
    me = lasting_identity(options)
    if args.only != "id" and not me.relay:
        if options.relay_mode == "default":
            log.warning("n0's relays did not answer, so the ticket names none. Run p2p doctor.")
        if not me.addresses:
            log.warning(
                "the ticket has no address, since the port changes with each start. Set IROH_PORT."
                if not options.port
                else "the ticket has no address: this host has no network but loopback."
            )
    if args.only:
        print(getattr(me, args.only))
    else:
        print(f"rank    {settings.rank}\nid      {me.id}\nticket  {me.ticket}")
