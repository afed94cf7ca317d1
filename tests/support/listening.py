"""`p2p ...`, with every frame that any of its processes handles kept in the folder HEARD."""

import os
import uuid
from pathlib import Path

from p2p.cli.main import program
from p2p.protocol import messages


def keep_frames(folder):
    header_of = messages.header_of

    def keep(frame):
        (folder / uuid.uuid4().hex).write_bytes(frame)
        return header_of(frame)

    folder.mkdir()
    messages.header_of = keep


if __name__ == "__main__":
    keep_frames(Path(os.environ["HEARD"]))
    program()
