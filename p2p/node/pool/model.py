"""The model that a leader hands out: its parts, its catalog, and its sizes for the planner."""

import hashlib
from dataclasses import dataclass

import msgspec

from p2p.errors import P2PError
from p2p.node.draft_model import DraftModel, find_draft_model
from p2p.planning import model as sizes
from p2p.protocol import options, speculation
from p2p.protocol.messages import Assignment
from p2p.protocol.pool_messages import Catalog, Part
from p2p.settings import Settings
from p2p.shards import parts, renumbered
from p2p.shards.checkpoint import Checkpoint, read_checkpoint
from p2p.shards.files import disk_errors
from p2p.shards.locate import derive_folder
from p2p.shards.manifest import find_manifest
from p2p.shards.naming import open_store
from p2p.shards.parts import Source
from p2p.shards.plan import possible_cuts
from p2p.shards.store import Cache

_AUTO_LENGTH = 4096  # the least that --max-model-len auto is to find room for


@dataclass(frozen=True)
class Shared:
    catalog: Catalog
    sources: list[Source]  # of the catalog's parts
    sizes: sizes.Model
    max_model_len: int
    assignment: Assignment  # the scheduler's, which has no tensors
    is_here: bool  # whether this machine has all the weights


@disk_errors()
def read_whole_model(name: str, revision: str | None, cache: Cache) -> Checkpoint:
    store = open_store(name, revision, cache)
    if not find_manifest(store):
        checkpoint = read_checkpoint(store)
        if not renumbered.position("", checkpoint.config, 1):
            return checkpoint
    raise P2PError(f"{name} is a shard, and a pool makes its own cuts. Give the whole model.")


def sizes_of(checkpoint: Checkpoint, dtype: object, length: object) -> tuple[sizes.Model, int]:
    """And the longest request to plan for. The arguments are vLLM's options, if given."""
    try:
        model = sizes.from_headers(checkpoint.config, "config.json", checkpoint.layout)
    except P2PError:
        model = sizes.roughly(checkpoint.config, checkpoint.layout)
    if not isinstance(length, int) or length < 1:
        context = model.context or _AUTO_LENGTH
        length = context if length is None else min(context, _AUTO_LENGTH)
    return model.in_float32() if dtype in ("float32", "float") else model, length


@disk_errors()
def share(settings: Settings) -> Shared:
    """It downloads no weights, and reads those that are here to hash them."""
    cache, given = Cache.at(settings.download_dir), settings.engine_options
    options.check_options(given, 2)
    checkpoint = read_whole_model(settings.model, settings.revision, cache)
    store, count = checkpoint.store, checkpoint.config.num_layers
    draft = find_draft_model(settings.model_copy(update={"world_size": 2}), True)
    checkpoint = checkpoint if draft.is_models_own else checkpoint.without_draft_head()
    drafting, with_code = draft.prepare(True), bool(settings.trust_remote_code)
    sources = parts.config_parts(checkpoint, with_code) + _draft_parts(draft, count, with_code)
    for source in parts.weight_parts(checkpoint):
        # A draft head may read the token embeddings.
        is_lent = speculation.may_be_a_head(drafting) and source.file.name.startswith("embeddings")
        sources.append(Source(store, source.file, (0, count - 1)) if is_lent else source)

    listed = [
        Part(source.file.name, source.file.size, digest, source.layers)
        for source, digest in zip(sources, parts.hashes(sources, cache), strict=True)
    ]
    commit = store.revision if store.is_on_the_hub else None
    handed_out = options.handed_out(given), speculation.handed_out(drafting)
    catalog = Catalog(
        "", store.public_name, count, listed, commit, *handed_out, settings.activations
    )
    # A model from the Hub stays the same model once its files have been downloaded here.
    named = [
        msgspec.structs.replace(part, blake3=None) if commit and source.store is store else part
        for part, source in zip(listed, sources, strict=True)
    ]
    described = msgspec.json.encode(msgspec.structs.replace(catalog, parts=named))
    catalog.id = hashlib.sha256(described).hexdigest()[:32]

    folder = derive_folder(checkpoint, checkpoint.config, checkpoint.tensors, cache)
    cut = min(possible_cuts(checkpoint.config), default=1)
    assignment = Assignment((cut, count - cut), str(folder), {}, drafting)
    model, length = sizes_of(checkpoint, given.get("dtype"), given.get("max_model_len"))
    return Shared(
        catalog, sources, model, length, assignment, all(each.is_here for each in sources)
    )


def _draft_parts(draft: DraftModel, num_layers: int, with_code: bool) -> list[Source]:
    if (store := draft.store) is None:
        return []
    weights = [name for name in store.sizes if name.endswith(".safetensors") and "/" not in name]
    if not weights:
        raise P2PError(
            f"the draft model {store.name} has only pickled weights, which no member would read. "
            "Save it as safetensors."
        )
    small = ["config.json", *(n for n in store.sizes if with_code and n.endswith(".py"))]
    return [parts.whole_file(store, name, f"draft/{name}", ()) for name in small] + [
        parts.whole_file(store, name, f"draft/{name}", (num_layers - 1,)) for name in weights
    ]
