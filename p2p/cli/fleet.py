"""`p2p fleet`: one OpenAI endpoint in front of replicas that follow the load."""

import argparse
import logging

import msgspec

from p2p.deploy.fleet import config as config_file
from p2p.deploy.fleet import overview as status
from p2p.deploy.fleet.home import Home
from p2p.errors import P2PError
from p2p.origins import Origins
from p2p.serve import access
from p2p.serve.gate import Gate

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=["status"], help="show the fleet of --config, or all fleets")
    add("--config", metavar="FILE", help="the fleet's YAML or JSON file")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8000, help="(default: 8000)")
    access.add_flag(parser)
    add("--json", action="store_true", help="with status: a line of JSON for each fleet")


def run(args: argparse.Namespace) -> None:
    if args.action == "status":
        _show(args.config, args.json)
    elif args.config is None:
        raise P2PError("give the fleet's config with --config FILE. It needs only `model: NAME`.")
    elif not 0 <= args.port <= 65535:
        raise P2PError(f"--port is {args.port}. Give 0 to 65535.")
    else:
        origins = Origins(args.host, access.allowed_origins(args.allowed_origins))
        _serve(args.config, args.host, args.port, origins)


def _serve(path: str, host: str, port: int, origins: Origins) -> None:
    from p2p.deploy.fleet import run as fleet
    from p2p.serve.listener import Listener

    config = config_file.read(path)
    home, key = Home.of(path, config.name), access.configured_key()
    if not key.isprintable():
        raise P2PError("VLLM_API_KEY must be one line of text.")
    with home.locked(), Listener(host, port, origins) as listener:
        before = status.read(home.status_file)
        is_checked = before and before.fingerprint == config.fingerprint
        if config.flags and not is_checked:
            config_file.check_start(config, path)
        if not (listener.is_local or key):
            log.warning(
                "anyone who can reach %s can use this fleet. Set VLLM_API_KEY.", listener.place
            )
        fleet.run(config, home, listener, Gate(origins, [key] if key else []))


def _show(path: str | None, as_json: bool) -> None:
    homes = Home.all() if path is None else [Home.of(path, config_file.read(path).name)]
    found = [(home, seen) for home in homes if (seen := status.read(home.status_file))]
    if not found:
        raise P2PError(f"no fleet has run{f' from {path}' if path else ''}. Start one first.")
    for number, (home, seen) in enumerate(found):
        if as_json:
            fields = msgspec.structs.asdict(seen) | {"is_running": home.is_running()}
            print(msgspec.json.encode(fields).decode())
        else:
            print(
                "\n" * bool(number)
                + status.describe(seen, home.is_running(), home.path / "replicas")
            )
