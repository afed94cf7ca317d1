"""IPv4 packets as a TUN device with offloads gives them: several to a batch. No I/O.

A batch is a virtio header, one copy of the IP and TCP or UDP headers, and the payloads of all
its packets end to end. The kernel takes it back in the same form.
"""

import struct
from collections.abc import Sequence

VIRTIO = struct.Struct("=BBHHHH")  # flags, kind, header size, payload size, and two of checksums
IP = VIRTIO.size
MAX_BATCH_BYTES = IP + 65535
_TCP = 6
_FIN_AND_PUSH = 0x09
_UDP_BATCH = 5
_ENDS = slice(IP + 12, IP + 24)  # both addresses and both ports
_UDP_PAYLOAD = IP + 28
_MAX_JOINED_BYTES = 65000
_MAX_JOINED_PACKETS = 64


def destination(batch: bytes) -> bytes | None:
    return batch[IP + 16 : IP + 20] if batch[IP] >> 4 == 4 else None


def measure(batch: bytes) -> tuple[int, int]:
    """How many packets it holds, and their bytes on a wire, where each has its own headers."""
    if not batch[1]:
        return 1, len(batch) - IP
    _, start, each = _layout(batch)
    count = -((start - len(batch)) // each)
    return count, len(batch) - IP + (count - 1) * (start - IP)


def part(batch: bytes, first: int, end: int) -> bytes:
    """A batch of the packets from `first` up to `end`.

    The TCP or UDP checksum stays marked as not yet computed, which a receiving host accepts.
    """
    if not batch[1]:
        return batch
    transport, start, each = _layout(batch)
    payload = batch[start + first * each : start + end * each]
    head = _resized(batch[:start], transport, len(payload))
    if len(payload) <= each:
        head[1] = 0
    if head[IP + 9] == _TCP:
        (sequence,) = struct.unpack_from("!I", head, transport + 4)
        struct.pack_into("!I", head, transport + 4, (sequence + first * each) % 2**32)
        if start + end * each < len(batch):
            head[transport + 13] &= ~_FIN_AND_PUSH
    return bytes(head) + payload


def joins(run: list[bytes], batch: bytes) -> bool:
    """Whether the batch can go on from these as one, as a network card would join them."""
    last = run[-1]
    return (
        batch[1] == _UDP_BATCH
        and batch[IP] == 0x45  # no IP options
        and len(batch) + sum(map(len, run)) < _MAX_JOINED_BYTES
        and batch[: IP + 2] == last[: IP + 2]
        and batch[_ENDS] == last[_ENDS]
        and (len(last) - _UDP_PAYLOAD) % (each := _layout(batch)[2]) == 0
        and each > _MAX_JOINED_BYTES / _MAX_JOINED_PACKETS
    )


def joined(run: list[bytes]) -> Sequence[bytes | bytearray | memoryview]:
    if len(run) == 1:
        return run
    payloads = [memoryview(batch)[_UDP_PAYLOAD:] for batch in run]
    return [_resized(run[0][:_UDP_PAYLOAD], IP + 20, sum(map(len, payloads))), *payloads]


def _resized(headers: bytes, transport: int, payload_bytes: int) -> bytearray:
    head = bytearray(headers)
    struct.pack_into("!H", head, IP + 2, len(head) - IP + payload_bytes)
    struct.pack_into("!H", head, IP + 10, 0)
    struct.pack_into("!H", head, IP + 10, -int.from_bytes(head[IP:transport]) % 0xFFFF)
    if head[IP + 9] != _TCP:
        struct.pack_into("!H", head, transport + 4, len(head) - transport + payload_bytes)
    return head


def _layout(batch: bytes) -> tuple[int, int, int]:
    """Where the TCP or UDP header starts, where the payloads start, and the size of each."""
    _, _, _, each, checksummed_from, _ = VIRTIO.unpack_from(batch)
    transport = IP + checksummed_from
    header_bytes = (batch[transport + 12] >> 4) * 4 if batch[IP + 9] == _TCP else 8
    return transport, transport + header_bytes, each
