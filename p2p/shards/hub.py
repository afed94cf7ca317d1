"""The Hugging Face Hub: its errors and limits, and reading parts of a repo's files."""

import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import httpx2
import huggingface_hub as hf
import msgspec
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, http_stream_backoff, parse_ratelimit_headers

from p2p.errors import P2PError
from p2p.files import write_whole
from p2p.shards import gguf
from p2p.shards.files import CHUNK_BYTES
from p2p.shards.store import COMMIT, Cache, Store, list_folder

log = logging.getLogger(__name__)

TIMEOUT_S = 60
PROBE_TIMEOUT_S = 10
# A download is given up after this many broken connections in a row that brought no bytes.
ATTEMPTS = 5
# The Hub counts requests over five minutes.
MAX_WAIT_S = 600

_VOCABULARY = re.compile(r"^(tokenizer|vocab)\.|tiktoken")

T = TypeVar("T")


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    """Turn the client's exceptions into messages that give the fix and never the token."""
    if not (hf.get_token() or "").isascii():
        raise P2PError("HF_TOKEN holds a character that no token has. Copy it again.")
    try:
        yield
    except errors.GatedRepoError:
        raise P2PError(
            f"{repo} is gated. Accept its terms on the Hub, and set HF_TOKEN to your token."
        ) from None
    except errors.RepositoryNotFoundError:
        raise P2PError(
            f"{repo} is no folder here and no repo that you can see on the Hub. "
            "Check the name; for a private repo, set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise P2PError(f"{repo} has no such revision. Check --revision.") from None
    except errors.HFValidationError as error:
        raise P2PError(f"{repo} is not a valid Hub name: {error}") from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, httpx2.HTTPError) as error:
        raise P2PError(_explain(repo, error)) from None


def _explain(repo: str, error: BaseException) -> str:
    if constants.is_offline_mode():
        return (
            f"{repo} is no folder here, what is needed of it is not in the cache, and "
            "HF_HUB_OFFLINE is set. Check the name and CACHE_DIR, or unset HF_HUB_OFFLINE."
        )
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    if not isinstance(error, errors.HfHubHTTPError):
        # The text of a transport error can quote the request's headers.
        return (
            f"cannot reach the Hub for {repo} ({type(error).__name__}). "
            "Check the network and run the same command again."
        )
    status = error.response.status_code
    said = f": {error.server_message}" if error.server_message else ""
    if token := hf.get_token():
        said = said.replace(token, "***")
    if status in (401, 403):
        fix = "Check HF_TOKEN and what it may do"
    elif status == 429 and not token:
        fix = "Set HF_TOKEN, which raises the limit, or try again later"
    elif status in (408, 429) or status >= 500:
        fix = "Try again later"
    else:
        fix = "Put that right and run the same command again"
    return f"the Hub refused a request for {repo} (HTTP {status}{said}). {fix}."


def patiently(call: Callable[[], T]) -> T:
    """Wait out the Hub's rate limit and its passing faults, which few of the client's calls do."""
    for attempt in range(ATTEMPTS - 1):
        try:
            return call()
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            wait_s = _told_to_wait(error.response, 2**attempt)
            if status not in (429, 500, 502, 503, 504) or wait_s > MAX_WAIT_S:
                raise
            log.warning("the Hub answered HTTP %d; trying again in %d s", status, wait_s)
            time.sleep(wait_s)
    return call()


def _told_to_wait(response: httpx2.Response, otherwise: int) -> int:
    if (limit := parse_ratelimit_headers(response.headers)) and limit.remaining == 0:
        return limit.reset_in_seconds + 1
    after = response.headers.get("Retry-After", "")
    return int(after) if after.isdecimal() else otherwise


class Repo(Store):
    """One commit of a repo. Its folder is the snapshot in the Hub cache."""

    is_on_the_hub = True

    def __init__(self, repo: str, prefix: str, known: Path, cache: Cache):
        """`known` is a file of it that has been downloaded."""
        folder = known.parent
        self.repo, self.prefix, self.cache = repo, prefix, cache
        self.commit = (folder.parent if prefix else folder).name
        # A commit never changes, so what was read of it once serves every later run, offline too.
        self.kept = cache.own / "hub-v1" / repo.replace("/", "--") / self.commit / prefix
        self.is_online = self._is_reachable(known)
        self._locations: dict[str, str] = {}
        self._resolving: dict[str, threading.Lock] = {}
        super().__init__(f"{repo}/{prefix}".rstrip("/"), folder, self._list(folder), self.commit)

    @property
    def public_name(self) -> str:
        return self.name

    def _list(self, folder: Path) -> dict[str, int]:
        record = self.kept / "files.json"
        here = list_folder(folder)
        try:
            listed = msgspec.json.decode(record.read_bytes(), type=dict[str, int])
        except (OSError, msgspec.DecodeError):
            if self.is_online:
                return self._list_remote(record) | here
            if _has_weights(folder):
                return here
            others = [s for s in _snapshots(self.repo, self.cache) if _has_weights(s / self.prefix)]
            raise P2PError(
                f"the weights of {self.repo} are not in the cache, and the Hub is out of reach. "
                f"{_offer(others) or 'Check CACHE_DIR, HF_HUB_OFFLINE, HF_TOKEN and the network.'}"
            ) from None
        if not self.is_online and any(map(_VOCABULARY.search, here)):
            # Whatever filled the cache took what a model needs, and may have left out the rest.
            listed = {name: size for name, size in listed.items() if ".safetensors" in name}
        return listed | here

    def _list_remote(self, record: Path) -> dict[str, int]:
        with hub_errors(self.repo):
            entries = hf.list_repo_tree(self.repo, revision=self.commit, recursive=True)
            listed = {
                entry.path.removeprefix(self.prefix): entry.size
                for entry in entries
                if isinstance(entry, hf.RepoFile) and entry.path.startswith(self.prefix)
            }
        with suppress(OSError):
            write_whole(record, msgspec.json.encode(listed))
        return listed

    def _is_reachable(self, known: Path) -> bool:
        """A Hub that is down gets one try, where the client would keep on for half a minute."""
        is_cached = _has_weights(known.parent) or (self.kept / "files.json").exists()
        try:
            hf.get_hf_file_metadata(self._url(known.name), timeout=PROBE_TIMEOUT_S)
        except errors.HfHubHTTPError as error:
            # Later calls wait as told. A failing Hub is worth the wait only with an empty cache.
            status = error.response.status_code
            return status == 429 or (status >= 500 and not is_cached)
        except (errors.OfflineModeIsEnabled, httpx2.HTTPError):
            return False
        return True

    def _url(self, file: str) -> str:
        return hf.hf_hub_url(self.repo, self.prefix + file, revision=self.commit)

    def can_read(self, file: str) -> bool:
        return self.is_online or self.is_here(file)

    def is_open_to_all(self) -> bool:
        with hub_errors(self.repo):
            info = patiently(partial(hf.model_info, self.repo))
        return info.private is False and info.gated is False

    def fetch(self, files: Iterable[str]) -> None:
        for file in files:
            if not self.is_here(file):
                with hub_errors(self.repo):
                    _download(self.repo, self.prefix + file, self.commit, self.cache)

    def _record(self, key: str) -> Path:
        return self.kept / "ranges" / hashlib.sha256(key.encode()).hexdigest()[:32]

    def recall(self, key: str) -> bytes | None:
        with suppress(OSError):
            return self._record(key).read_bytes()
        return None

    def remember(self, key: str, data: bytes) -> None:
        with suppress(OSError):
            write_whole(self._record(key), data)

    def read(self, file: str, start: int, size: int) -> bytes:
        if self.is_here(file):
            return super().read(file, start, size)
        key = f"{file} {start} {size}"
        if (data := self.recall(key)) is None or len(data) != size:
            self.remember(key, data := super().read(file, start, size))
        return data

    def stream(self, file: str, start: int, size: int) -> Iterator[bytes]:
        if self.is_here(file):
            yield from super().stream(file, start, size)
            return
        stop, failures = start + size, 0
        with hub_errors(self.repo):
            while start < stop:
                try:
                    for chunk in self._request(file, start, stop):
                        start, failures = start + len(chunk), 0
                        yield chunk
                except httpx2.TransportError as error:
                    if (failures := failures + 1) == ATTEMPTS:
                        raise
                    log.warning("%s: %s; trying again", self.where(file), type(error).__name__)
                    yield b""  # lets a caller that was interrupted meanwhile stop
                    time.sleep(2 ** (failures - 1) - 1)

    def _locate(self, file: str, expired: str | None) -> str:
        """Where the Hub keeps a file. It limits how often it is asked, and its storage does not."""
        with self._resolving.setdefault(file, threading.Lock()):
            if self._locations.get(file) in (None, expired):
                # The client's own Accept header would get a Xet record, and no address.
                ask = partial(hf.get_hf_file_metadata, self._url(file), timeout=TIMEOUT_S)
                self._locations[file] = patiently(partial(ask, headers={"Accept": "*/*"})).location
            return self._locations[file]

    @contextmanager
    def _get(self, file: str, wanted: str) -> Iterator[httpx2.Response]:
        expired = None
        while True:
            url = self._locate(file, expired)
            is_hub = httpx2.URL(url).netloc == httpx2.URL(self._url(file)).netloc
            headers = build_hf_headers(token=None if is_hub else False)
            headers |= {"Range": f"bytes={wanted}", "Accept-Encoding": "identity"}
            with http_stream_backoff(
                "GET", url, headers=headers, timeout=TIMEOUT_S, retry_on_exceptions=()
            ) as response:
                if expired or not response.is_client_error:
                    yield response
                    return
            expired = url

    def _request(self, file: str, start: int, stop: int) -> Iterator[bytes]:
        wanted = f"{start}-{stop - 1}"
        with self._get(file, wanted) as response:
            hf.utils.hf_raise_for_status(response)
            if not response.headers.get("Content-Range", "").startswith(f"bytes {wanted}/"):
                raise P2PError(
                    f"the server does not answer range requests for {self.where(file)}. "
                    f"Download the model first: hf download {self.repo}"
                )
            for chunk in response.iter_bytes(CHUNK_BYTES):
                yield chunk[: stop - start]
                if (start := start + len(chunk)) > stop:
                    return
        if start < stop:
            raise httpx2.ReadError("the response ended early")


def _download(repo: str, file: str, revision: str | None, cache: Cache) -> Path:
    download = partial(hf.hf_hub_download, repo, file, revision=revision, cache_dir=cache.hub)
    try:
        return Path(patiently(download))
    except OSError as error:
        if error.errno:  # The client's own errors are OSErrors too, with no number.
            error.filename = error.filename or cache.hub
        raise


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def _snapshots(repo: str, cache: Cache) -> list[Path]:
    folder = cache.hub / f"models--{repo.replace('/', '--')}" / "snapshots"
    return sorted(path for path in folder.glob("*") if COMMIT.fullmatch(path.name))


def _offer(snapshots: list[Path]) -> str:
    commits = ", ".join(snapshot.name for snapshot in snapshots[:8])
    return commits and f"The cache holds {commits}: give --revision the commit to use."


def _unnamed_snapshot(repo: str, name: str, revision: str | None, cache: Cache) -> Path | None:
    """A download by commit, or a copy of a cache, may leave no record of which commit is main."""
    held = [snapshot for snapshot in _snapshots(repo, cache) if (snapshot / name).is_file()]
    if not held:
        return None
    refs = [path for path in held[0].parents[1].glob("refs/**/*") if path.is_file()]
    is_named = any(ref.read_text(errors="replace").strip() == held[0].name for ref in refs)
    if len(held) > 1 or is_named or revision not in (None, "main"):
        raise P2PError(
            f"the Hub is out of reach, and the cache does not say which commit of {repo} is "
            f"{revision or 'main'}. {_offer(held)}"
        )
    log.info("the Hub is out of reach; using %s at %s, its only snapshot", repo, held[0].name)
    return held[0] / name


def open_repo(
    repo: str, revision: str | None, cache: Cache, part: str | None, config: str = "config.json"
) -> Repo:
    prefixes = ["", f"{part}/"] if part else [""]
    with hub_errors(repo):
        for prefix in prefixes:
            name = f"{prefix}{config}"
            known = hf.try_to_load_from_cache(repo, name, cache.hub, revision)
            try:
                path = _download(repo, name, revision, cache)
            except errors.RemoteEntryNotFoundError:
                continue
            except errors.LocalEntryNotFoundError:
                if known is hf._CACHED_NO_EXIST:
                    continue
                if not (found := _unnamed_snapshot(repo, name, revision, cache)):
                    if prefix != prefixes[-1] and _snapshots(repo, cache):
                        continue
                    raise
                path = found
            return Repo(repo, prefix, path, cache)
        # A repo of GGUF files has no config either, but nearly any has a card.
        with suppress(errors.RemoteEntryNotFoundError, errors.LocalEntryNotFoundError):
            gguf.check(Repo(repo, "", _download(repo, "README.md", revision, cache), cache))
    if config != "config.json":
        raise P2PError(f"{repo} has no {config}.")
    raise P2PError(
        f"{repo} has no config.json, so it is not a model in the Transformers format. "
        "If it is a shard whose upload was interrupted, run shard.py again."
    )
