"""Which input to read, and how its rows become requests."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Kind = Literal["jsonl", "text", "csv", "parquet", "hf", "hf-disk"]
ServerKind = Literal["own", "other"]
Api = Literal["chat-completion", "completion", "embedding"]


@dataclass(frozen=True)
class Data:
    """All that decides which requests are sent, so on a resume only the rows may change."""

    path: str  # a file, a folder, a glob, or a dataset's name on the Hub
    model: str
    kind: Kind | None = None  # None: told from the path
    loader_arguments: Mapping[str, Any] = field(default_factory=dict)
    id_column: str | None = None  # None: the usual names
    input_column: str | None = None
    api: Api | None = None  # None: told from each row
    system: str | None = None  # for the chats that have no system message of their own
    reads_system_column: bool = True  # false for results that were begun without it
    udf_file: Path | None = None
    udf_name: str | None = None
    udf_arguments: Mapping[str, Any] = field(default_factory=dict)
    request_values: Mapping[str, Any] = field(default_factory=dict)  # with any `extra_body`
    num_samples: int | None = None
    sample_seed: int = 0
    # Who answers: `p2p serve`, a server whose keys we cannot know, or None for `generate`.
    server: ServerKind | None = "other"
