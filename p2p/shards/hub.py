"""The Hugging Face Hub: reading parts of a repo's files, and uploading a shard."""

import glob
import hashlib
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import huggingface_hub as hf
import msgspec
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, http_stream_backoff, validate_repo_id

from p2p.errors import P2PError
from p2p.files import write_whole
from p2p.shards.files import CHUNK_BYTES
from p2p.shards.store import Cache, Store, list_folder

log = logging.getLogger(__name__)

TIMEOUT_S = 60
PROBE_TIMEOUT_S = 10
# A download is given up after this many broken connections in a row that brought no bytes.
ATTEMPTS = 5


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
    fix = "Check HF_TOKEN and what it may do" if status in (401, 403) else "Try again later"
    return f"the Hub refused a request for {repo} (HTTP {status}{said}). {fix}."


class Repo(Store):
    """One commit of a repo. Its folder is the snapshot in the Hub cache."""

    def __init__(self, repo: str, prefix: str, folder: Path, cache: Cache):
        self.repo, self.prefix, self.cache = repo, prefix, cache
        self.commit = (folder.parent if prefix else folder).name
        # A commit never changes, so what was read of it once serves every later run, offline too.
        self.kept = cache.own / "hub-v1" / repo.replace("/", "--") / self.commit / prefix
        super().__init__(f"{repo}/{prefix}".rstrip("/"), folder, self._list(folder), self.commit)

    @property
    def public_name(self) -> str:
        return self.name

    def _list(self, folder: Path) -> dict[str, int]:
        record = self.kept / "files.json"
        here = list_folder(folder)
        if self._is_reachable():
            with hub_errors(self.repo):
                entries = hf.list_repo_tree(self.repo, revision=self.commit, recursive=True)
                listed = {
                    entry.path.removeprefix(self.prefix): entry.size
                    for entry in entries
                    if isinstance(entry, hf.RepoFile) and entry.path.startswith(self.prefix)
                }
            with suppress(OSError):
                write_whole(record, msgspec.json.encode(listed))
            return listed | here
        try:
            listed = msgspec.json.decode(record.read_bytes(), type=dict[str, int])
        except (OSError, msgspec.DecodeError):
            if any(name.endswith(".safetensors") for name in here):
                return here
            raise P2PError(
                f"the weights of {self.repo} are not in the cache, and the Hub is out of reach. "
                "Check CACHE_DIR, HF_HUB_OFFLINE, HF_TOKEN and the network."
            ) from None
        if any(name.startswith("tokenizer") for name in here):
            # Whatever filled the cache took what a model needs, and may have left out the rest.
            listed = {name: size for name, size in listed.items() if ".safetensors" in name}
        return listed | here

    def _is_reachable(self) -> bool:
        """One try, where the client's other calls would keep trying for half a minute."""
        url = hf.hf_hub_url(self.repo, f"{self.prefix}config.json", revision=self.commit)
        try:
            hf.get_hf_file_metadata(url, timeout=PROBE_TIMEOUT_S)
        except (errors.OfflineModeIsEnabled, httpx2.HTTPError):
            return False
        return True

    def fetch(self, files: Iterable[str]) -> None:
        with hub_errors(self.repo):
            for file in files:
                if not self.is_here(file):
                    name = self.prefix + file
                    hf.hf_hub_download(
                        self.repo, name, revision=self.commit, cache_dir=self.cache.hub
                    )

    def read(self, file: str, start: int, size: int) -> bytes:
        if self.is_here(file):
            return super().read(file, start, size)
        key = hashlib.sha256(f"{file} {start} {size}".encode()).hexdigest()
        record = self.kept / "ranges" / key[:32]
        with suppress(OSError):
            if len(data := record.read_bytes()) == size:
                return data
        data = super().read(file, start, size)
        with suppress(OSError):
            write_whole(record, data)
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

    def _request(self, file: str, start: int, stop: int) -> Iterator[bytes]:
        url = hf.hf_hub_url(self.repo, self.prefix + file, revision=self.commit)
        wanted = f"{start}-{stop - 1}"
        headers = build_hf_headers() | {"Range": f"bytes={wanted}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET", url, headers=headers, timeout=TIMEOUT_S, retry_on_exceptions=()
        ) as response:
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


def open_repo(repo: str, revision: str | None, cache: Cache, part: str | None) -> Repo:
    prefixes = ["", f"{part}/"] if part else [""]
    with hub_errors(repo):
        for prefix in prefixes:
            name = f"{prefix}config.json"
            known = hf.try_to_load_from_cache(repo, name, cache.hub, revision)
            try:
                path = hf.hf_hub_download(repo, name, revision=revision, cache_dir=cache.hub)
            except errors.RemoteEntryNotFoundError:
                continue
            except errors.LocalEntryNotFoundError:
                if known is hf._CACHED_NO_EXIST:
                    continue
                raise
            return Repo(repo, prefix, Path(path).parent, cache)
    raise P2PError(
        f"{repo} has no config.json, so it is not a model in the Transformers format. "
        "If it is a shard whose upload was interrupted, run shard.py again."
    )


def check_upload(repos: Iterable[str], private: bool) -> None:
    """Refuse an upload that is bound to fail, or to publish what should be private."""
    if constants.is_offline_mode():
        raise P2PError("cannot upload while HF_HUB_OFFLINE is set. Unset it, or drop --remote-dir.")
    if not hf.get_token():
        raise P2PError(
            "uploading needs a token that may write. Set HF_TOKEN, or drop --remote-dir."
        )
    for position, repo in enumerate(repos):
        with hub_errors(repo):
            validate_repo_id(repo)
            if position == 0:
                hf.whoami()
            if private and hf.repo_exists(repo) and not hf.model_info(repo).private:
                raise P2PError(
                    f"{repo} exists and is public, but --private was given. "
                    "Make it private on the Hub, or choose another --remote-dir."
                )


def upload(folder: Path, files: Iterable[str], repo: str, private: bool) -> None:
    """Make `repo` hold these files. The client skips those that the Hub already has."""
    with hub_errors(repo):
        hf.create_repo(repo, private=private or None, exist_ok=True)
        try:
            hf.upload_folder(
                repo_id=repo,
                folder_path=folder,
                allow_patterns=[glob.escape(file) for file in files],
                delete_patterns=["*.safetensors", "*.safetensors.index.json"],
                commit_message="Upload a shard for p2p-vllm",
            )
        except (RuntimeError, ValueError) as error:
            # The client wraps a failed transfer in these.
            if isinstance(error, httpx2.HTTPError):
                raise
            if isinstance(error.__cause__, httpx2.HTTPError):
                raise error.__cause__ from None
            raise P2PError(f"cannot upload {repo}: {error}. Run the same command again.") from None
