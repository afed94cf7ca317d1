"""Opens the folder or Hub repo that a user names."""

import re
from pathlib import Path

from p2p.errors import P2PError
from p2p.shards import gguf
from p2p.shards.store import Cache, Store, open_folder


def open_store(
    model: str,
    revision: str | None,
    cache: Cache,
    part: str | None = None,
    config: str = "config.json",
) -> Store:
    """The folder or repo `model`; or its subfolder `part`, if it holds shards and no model."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        shards = sorted(p.name for p in path.glob("shard_[0-9]*") if p.is_dir())
        if not shards or (path / "config.json").exists():
            return open_folder(path)
        if part is None:
            raise P2PError(f"{model} holds shards. Give the whole model that they were cut from.")
        if part not in shards:
            raise P2PError(
                f"{model} has no {part} (it has {', '.join(shards)}). "
                "Copy that shard here, or check RANK and WORLD_SIZE."
            )
        return open_folder(path / part)
    if path.is_file() and path.suffix == ".gguf":
        with path.open("rb") as file:
            raise gguf.refusal(model, file.read(gguf.HEAD_BYTES))
    if path.is_file():
        raise P2PError(f"{model} is a file. Give the model's folder, the one with config.json.")
    if re.fullmatch(r"shard_[0-9]+", path.name):
        raise P2PError(f"there is no folder {model}. Copy that shard here, or run shard.py.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise P2PError(f"{model!r} is neither a folder nor a Hub name such as USER/MODEL.")

    from p2p.shards.hub import open_repo  # its HTTP client is slow to import

    return open_repo(model, revision, cache, part, config)
