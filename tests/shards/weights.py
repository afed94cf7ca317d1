"""Makes and reads checkpoints through the safetensors library, not through the code under test."""

import json
import zlib
from pathlib import Path

import numpy as np
import safetensors
from blake3 import blake3
from safetensors.numpy import save_file

LAYER = ("self_attn.q_proj.weight", "self_attn.k_proj.weight", "mlp.up_proj.weight")
OUTSIDE = ("model.embed_tokens.weight", "model.norm.weight", "lm_head.weight")


def noise(name, shape=(8, 8), dtype=np.float32):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    data = np.random.default_rng(zlib.crc32(name.encode())).bytes(size)
    return np.frombuffer(data, dtype).reshape(shape)


def tensors_for(layers=4, prefix="model.layers.", outside=OUTSIDE, shape=(8, 8)):
    names = [*outside, *(f"{prefix}{n}.{name}" for n in range(layers) for name in LAYER)]
    is_vector = lambda name: "norm" in name or "ln_f" in name  # noqa: E731
    return {name: noise(name, shape[:1] if is_vector(name) else shape) for name in names}


def save_model(folder, tensors=None, files=1, **config):
    """A checkpoint with these tensors; in several files it has an index."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    tensors = tensors_for() if tensors is None else tensors
    config = {"num_hidden_layers": 4, "tie_word_embeddings": False, **config}
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != ...}))
    if files == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    homes = {name: f"model-{i % files}.safetensors" for i, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: t for name, t in tensors.items() if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def read_file(path):
    """Name -> type, shape and bytes."""
    return dict(safetensors.deserialize(Path(path).read_bytes()))


def read_folder(folder):
    return {k: v for path in Path(folder).glob("*.safetensors") for k, v in read_file(path).items()}


def read_stage(weights):
    files = {path: read_file(path) for path in {path for path, _ in weights.tensors.values()}}
    return {name: files[path][inner] for name, (path, inner) in weights.tensors.items()}


def layer_numbers(names):
    stack = ("model.layers.", "backbone.layers.")
    return sorted({int(name.split(".")[2]) for name in names if name.startswith(stack)})


def outside_layers(names, prefix="model.layers."):
    return {name for name in names if not name.startswith(prefix)}


def contents(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def add_to_shard(folder, name, text):
    """Put a file in a shard and its manifest, as a release that copied more files did."""
    manifest = Path(folder, "p2p_shard.json")
    Path(folder, name).write_text(text)
    record = {"size": len(text), "blake3": blake3(text.encode()).hexdigest()}
    edit_json(manifest, files=json.loads(manifest.read_text())["files"] | {name: record})
