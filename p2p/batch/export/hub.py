"""Uploads an export as a dataset, which is private unless its owner says otherwise."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from p2p.errors import P2PError

_FILE = "data/train.parquet"  # `datasets` and the Hub's viewer tell the split from this name
_NO_ROWS = {".gitattributes", "README.md", "LICENSE", "LICENSE.md"}


def check(repo: str, public: bool) -> None:
    """Refuses an upload that is bound to fail, before the export takes its time."""
    _apart(_check, repo, public)


def upload(path: Path, repo: str, public: bool) -> bool:
    """Whether the dataset is public."""
    return _apart(_upload, path, repo, public)


def _apart(function: Callable[..., bool], *arguments: Any) -> bool:
    """The Hub's client reads its variables once, and here it gets a job's, which are offline."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _check(repo: str, public: bool) -> bool:
    import huggingface_hub as hf

    from p2p.shards.hub import hub_errors, patiently
    from p2p.shards.upload import check_account

    if repo.count("/") != 1:
        raise P2PError(f"--push-to-hub takes OWNER/NAME, not {repo!r}.")
    check_account([repo], "--push-to-hub")
    with hub_errors(repo):
        try:
            info = patiently(partial(hf.dataset_info, repo))
        except hf.errors.RepositoryNotFoundError:
            return public
    if not (info.private or public):
        raise P2PError(
            f"{repo} exists and is public. Make it private on the Hub, choose another name, or "
            "publish the answers with --public."
        )
    if others := sorted({each.rfilename for each in info.siblings or ()} - {_FILE, *_NO_ROWS}):
        raise P2PError(
            f"{repo} holds {others[0]}, which could be read together with the answers. Choose "
            "another name."
        )
    return not info.private


def _upload(path: Path, repo: str, public: bool) -> bool:
    import huggingface_hub as hf

    from p2p.shards.hub import hub_errors, patiently
    from p2p.shards.upload import transfer_errors

    where: dict[str, Any] = {"repo_id": repo, "repo_type": "dataset"}
    with hub_errors(repo), transfer_errors(repo):
        patiently(partial(hf.create_repo, **where, private=not public, exist_ok=True))
        is_public = _check(repo, public)  # again, as an export can take long
        where |= {"path_in_repo": _FILE, "commit_message": "Export a batch of p2p-vllm"}
        patiently(partial(hf.upload_file, **where, path_or_fileobj=path))
    return is_public
