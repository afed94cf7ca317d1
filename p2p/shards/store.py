"""Where a checkpoint's files are: a folder here, a Hub repo in `hub`."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from p2p.errors import P2PError
from p2p.shards.files import CHUNK_BYTES, as_utf8, disk_errors, is_inside, size_text

COMMIT = re.compile(r"[0-9a-f]{40}")
TEMPLATES = "additional_chat_templates"
_MODULES = "[0-9]*_*"  # the folders of Sentence Transformers, as in 1_Pooling


@dataclass(frozen=True)
class Cache:
    hub: Path  # laid out by huggingface_hub, and shared with other programs
    own: Path

    @classmethod
    def at(cls, folder: Path | None) -> "Cache":
        """The cache in `folder`, or else in CACHE_DIR, or else under HF_HOME."""
        from huggingface_hub import constants

        if chosen := folder or os.environ.get("CACHE_DIR"):
            root = Path(chosen).expanduser().absolute()
            return cls(root, root / "p2p-vllm")
        return cls(Path(constants.HF_HUB_CACHE), Path(constants.HF_ASSETS_CACHE, "p2p-vllm"))


class Store:
    """A folder of files. A subclass may have files that are not in the folder yet."""

    is_on_the_hub = False

    def __init__(self, name: str, folder: Path, sizes: dict[str, int], revision: str | None):
        self.name = name
        self.folder = folder
        self.sizes = {file: size for file, size in sorted(sizes.items()) if is_inside(file)}
        self.revision = revision

    @property
    def public_name(self) -> str:
        """A name that may be published: it gives away no path on this machine."""
        return self.folder.name

    def where(self, file: str) -> str:
        return f"{self.name}/{file}"

    def is_here(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def can_read(self, file: str) -> bool:
        return True

    def is_open_to_all(self) -> bool:
        """Whether anyone at all may already download these files."""
        return False

    def recall(self, key: str) -> bytes | None:
        """What `remember` was given, if the store's files never change."""
        return None

    def remember(self, key: str, data: bytes) -> None:
        pass

    def fetch(self, files: Iterable[str]) -> None:
        """Bring these files into the folder."""

    def stream(self, file: str, start: int, size: int) -> Iterator[bytes]:
        path = self.folder / file
        with disk_errors(f"reading {path}"), path.open("rb", buffering=0) as source:
            source.seek(start)
            while size:
                chunk = source.read(min(size, CHUNK_BYTES))
                if not chunk:
                    raise P2PError(f"{self.where(file)} is truncated. Copy or download it again.")
                size -= len(chunk)
                yield chunk

    def read(self, file: str, start: int, size: int) -> bytes:
        """A small part of a large file."""
        return b"".join(self.stream(file, start, size))

    def check_size(self, file: str, limit: int) -> None:
        if self.sizes[file] > limit:
            raise P2PError(
                f"{self.where(file)} is {size_text(self.sizes[file])}; "
                f"the limit for such a file is {size_text(limit)}."
            )

    def read_whole(self, file: str, limit: int) -> bytes:
        self.check_size(file, limit)
        self.fetch([file])
        return (self.folder / file).read_bytes()

    def read_text(self, file: str, limit: int) -> str:
        return as_utf8(self.read_whole(file, limit)).decode(errors="replace")


def list_folder(folder: Path) -> dict[str, int]:
    paths = [*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*"), *folder.glob(f"{_MODULES}/*")]
    return {str(p.relative_to(folder)): p.stat().st_size for p in paths if p.is_file()}


def open_folder(folder: Path) -> Store:
    path = Path(os.path.abspath(folder))  # noqa: PTH100  (resolve() would lose a link's name)
    in_hub_cache = path.parent.name == "snapshots" and COMMIT.fullmatch(path.name)
    return Store(str(folder), path, list_folder(path), path.name if in_hub_cache else None)
