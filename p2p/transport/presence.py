"""Where a stage started here could be reached, found without starting one."""

import asyncio
import secrets
from contextlib import AbstractContextManager
from dataclasses import replace

from p2p.transport.endpoint import Endpoint
from p2p.transport.identity import id_of, stage_key
from p2p.transport.options import LinkError, LinkOptions
from p2p.transport.peers import Peer, given_peers
from p2p.transport.route import Route


def look_around(options: LinkOptions, secret: bytes | None = None) -> Peer:
    """This host's addresses, and its relay if that answers.

    The key is fresh by default: a relay would drop a running stage for a caller with its id.
    """

    async def look() -> Peer:
        endpoint = await Endpoint.bind(options, secret or secrets.token_bytes(32))
        try:
            await endpoint.reach_relay()
            return endpoint.describe()
        finally:
            await endpoint.close()

    return asyncio.run(look())


def reached_relay(options: LinkOptions) -> str | None:
    """The relay that takes this stage. The user's own may admit listed ids alone."""
    options = replace(options, port=0)
    relay = look_around(options).relay
    if relay or options.relay_mode == "default" or options.trusts_folder:
        return relay
    with _own_key(options) as secret:
        return look_around(options, secret).relay


def lasting_identity(options: LinkOptions) -> Peer:
    """The stage that these options start, with only what will still be true when it runs."""
    if options.trusts_folder:
        raise LinkError(
            "with P2P_RENDEZVOUS a stage has a fresh id on each start, and the stages find each "
            "other through the folder. Unset it to get an id that lasts."
        )
    with _own_key(options) as secret:
        own_id = id_of(secret)
    route = Route.of(options)
    seen = look_around(options) if options.port or options.relay_mode == "default" else Peer(own_id)
    return Peer(
        own_id, seen.addresses if options.port else (), route.public_url if route else seen.relay
    )


def _own_key(options: LinkOptions) -> AbstractContextManager[bytes]:
    given = given_peers(options)
    return stage_key(options, given[options.next_rank].id if given else None)
