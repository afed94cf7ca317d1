"""IPv4 packets as a TUN device with offloads gives them: several to a batch. No I/O.

A batch is a virtio header, one copy of the IP and TCP or UDP headers, and the payloads of all
its packets end to end. The kernel takes it back in the same form.
"""

import struct

VIRTIO = struct.Struct("=BBHHHH")  # flags, kind, header size, payload size, and two of checksums
IP = VIRTIO.size
MAX_BATCH_BYTES = IP + 65535
_TCP = 6
_FIN_AND_PUSH = 0x09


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
    head = bytearray(batch[:start])
    payload = batch[start + first * each : start + end * each]
    if len(payload) <= each:
        head[1] = 0
    struct.pack_into("!H", head, IP + 2, start - IP + len(payload))
    struct.pack_into("!H", head, IP + 10, 0)
    struct.pack_into("!H", head, IP + 10, -int.from_bytes(head[IP:transport]) % 0xFFFF)
    if head[IP + 9] == _TCP:
        (sequence,) = struct.unpack_from("!I", head, transport + 4)
        struct.pack_into("!I", head, transport + 4, (sequence + first * each) % 2**32)
        if start + end * each < len(batch):
            head[transport + 13] &= ~_FIN_AND_PUSH
    else:
        struct.pack_into("!H", head, transport + 4, start - transport + len(payload))
    return bytes(head) + payload


def _layout(batch: bytes) -> tuple[int, int, int]:
    """Where the TCP or UDP header starts, where the payloads start, and the size of each."""
    _, _, _, each, checksummed_from, _ = VIRTIO.unpack_from(batch)
    transport = IP + checksummed_from
    header_bytes = (batch[transport + 12] >> 4) * 4 if batch[IP + 9] == _TCP else 8
    return transport, transport + header_bytes, each
