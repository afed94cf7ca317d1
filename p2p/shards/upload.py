"""Uploads a shard to the Hub, and shows it to nobody who could not see its model."""

import glob
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id

from p2p.errors import P2PError
from p2p.shards.hub import hub_errors, patiently
from p2p.shards.manifest import MANIFEST, Manifest, read_record
from p2p.shards.store import open_folder

log = logging.getLogger(__name__)

CARD = "README.md"
_COMMIT_MESSAGE = "Upload a shard for p2p-vllm"
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---[ \t]*\n?", re.DOTALL)


def check_account(repos: Iterable[str], flag: str = "--remote-dir") -> None:
    """Refuse an upload that is bound to fail. `flag` asked for it."""
    if constants.is_offline_mode():
        raise P2PError(f"cannot upload while HF_HUB_OFFLINE is set. Unset it, or drop {flag}.")
    if not hf.get_token():
        raise P2PError(f"uploading needs a token that may write. Set HF_TOKEN, or drop {flag}.")
    for position, repo in enumerate(repos):
        with hub_errors(repo):
            validate_repo_id(repo)
            if position == 0:
                patiently(hf.whoami)


def check_visibility(repo: str, private: bool | None) -> bool:
    """Whether `repo` exists and is public, which is refused if it should be private."""
    with hub_errors(repo):
        try:
            is_public = not patiently(partial(hf.model_info, repo)).private
        except errors.RepositoryNotFoundError:
            return False
    if private and is_public:
        raise P2PError(
            f"{repo} exists and is public, and these weights are to stay private. Make it private "
            "on the Hub, choose another --remote-dir, or publish the weights with --public."
        )
    return is_public


def upload(folder: Path, files: Sequence[str], repo: str, private: bool | None) -> None:
    """Make `repo` hold these files. The client skips those that the Hub already has."""
    with hub_errors(repo):
        patiently(partial(hf.create_repo, repo, private=private, exist_ok=True))
        is_public = check_visibility(repo, private)  # again, as cutting can take hours
        leftovers = sorted(_earlier_files(repo) - {*files})
        if CARD in files:
            _upload_card(folder / CARD, repo)
        stale = ["*.safetensors", "*.safetensors.index.json", *map(glob.escape, leftovers)]
        patiently(partial(_upload_folder, folder, {*files} - {CARD}, stale, repo))
    if exposed := [name for name in leftovers if not name.endswith(".safetensors")]:
        log.warning(
            "removed %s from %s, but its history still has them. If one holds a secret, "
            "change that secret and delete the repo.",
            ", ".join(exposed),
            repo,
        )
    log.info("%s is uploaded, and is %s", repo, "public" if is_public else "private")


def _earlier_files(repo: str) -> set[str]:
    """What an earlier upload put there. Whatever else the repo holds is its owner's."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            path = patiently(partial(hf.hf_hub_download, repo, MANIFEST, cache_dir=scratch))
            return set(read_record(open_folder(Path(path).parent), MANIFEST, Manifest).files)
        except (errors.RemoteEntryNotFoundError, P2PError):
            return set()


def _upload_card(path: Path, repo: str) -> None:
    """Trainers write metadata that the Hub refuses, such as a local path for `base_model`."""

    def send(content: bytes) -> None:
        where = partial(hf.upload_file, repo_id=repo, path_in_repo=CARD)
        patiently(partial(where, path_or_fileobj=content, commit_message=_COMMIT_MESSAGE))

    try:
        send(path.read_bytes())
    except ValueError as refusal:
        reason = getattr(refusal, "server_message", None) or " ".join(str(refusal).split())
        log.warning("uploading the metadata in %s as text, since the Hub says: %s", path, reason)
        text = path.read_text("utf-8-sig", errors="replace")
        if found := _FRONT_MATTER.match(text):
            text = f"```yaml\n{found[1]}\n```\n{text[found.end() :]}"
        try:
            send(text.encode())
        except ValueError:
            raise P2PError(
                f"the Hub refuses the model's {CARD} ({reason}). Correct it, or move it away."
            ) from None


def _upload_folder(folder: Path, files: Iterable[str], stale: list[str], repo: str) -> None:
    with transfer_errors(repo):
        hf.upload_folder(
            repo_id=repo,
            folder_path=folder,
            allow_patterns=[glob.escape(file) for file in files],
            delete_patterns=stale,
            commit_message=_COMMIT_MESSAGE,
        )


@contextmanager
def transfer_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        # The client wraps a failed transfer in these.
        if isinstance(error, httpx2.HTTPError):
            raise
        if isinstance(error.__cause__, httpx2.HTTPError):
            raise error.__cause__ from None
        raise P2PError(f"cannot upload {repo}: {error}. Run the same command again.") from None
