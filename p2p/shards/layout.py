"""Which stage needs which tensor, told from names alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from p2p.errors import P2PError
from p2p.shards.config import Config
from p2p.shards.headers import Tensor

# The first number in a name is the position in a stack: model.layers.7.mlp.experts.3.weight
_IN_STACK = re.compile(r"((?:[^.]+\.)+?)([0-9]{1,6})\.")
_OTHER_SENSE = re.compile(r"vis(ion|ual)|audio|image|speech|projector|qformer|resampler|\bvit\.")
_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|embeddings?|embed)\.\w+$"
)
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|output_layer)\.|^(language_model\.)?(output|head)\.")
_DRAFT_HEAD = re.compile(r"(^|\.)(mtp|mtp_layers|nextn)\.")


class UnknownLayout(P2PError):
    """The tensors do not fall into the layers that the config gives."""


@dataclass(frozen=True)
class Layout:
    prefix: str  # a layer's tensors are named prefix + number + "."
    layers: list[list[Tensor]]
    first: list[Tensor]  # what the first stage needs besides its layers
    last: list[Tensor]
    # vLLM builds some small modules (position embeddings, the final norm) and any vision tower
    # on every stage, and refuses to start without their weights.
    everywhere: list[Tensor]

    @property
    def head(self) -> list[Tensor]:
        """Empty where the embeddings serve as the head, and no copy of them is stored."""
        own = (tensor for tensor in self.last if not tensor.name.startswith(self.prefix))
        return [t for t in own if _HEAD.search(t.name) and not _DRAFT_HEAD.search(t.name)]

    @property
    def everywhere_for_text(self) -> list[Tensor]:
        return [tensor for tensor in self.everywhere if not _OTHER_SENSE.search(tensor.name)]

    def outside_layers(self, is_first: bool, is_last: bool) -> list[Tensor]:
        tensors = self.everywhere + self.first * is_first + self.last * is_last
        return list({tensor.name: tensor for tensor in tensors}.values())

    def of_stage(self, layers: range) -> list[Tensor]:
        """The tensors of the stage that holds these layers."""
        tensors = self.outside_layers(layers.start == 0, layers.stop == len(self.layers))
        return tensors + [tensor for layer in layers for tensor in self.layers[layer]]

    def within_layer(self, tensor: Tensor) -> str:
        """The name of a layer's tensor, after the layer's number."""
        return tensor.name.removeprefix(self.prefix).partition(".")[2]


def in_draft_head(name: str, layout: Layout) -> bool:
    """Of a tensor that the last stage holds besides its layers."""
    return bool(_DRAFT_HEAD.search(name)) or name.startswith(layout.prefix)


def has_draft_head(names: Iterable[str], num_layers: int) -> bool:
    """Many copies of a model have lost the MTP head that their config still names."""
    past_the_last = f"layers.{num_layers}."
    return any(
        _DRAFT_HEAD.search(name) or (past_the_last in name and not _OTHER_SENSE.search(name))
        for name in names
    )


def find_layout(tensors: Sequence[Tensor], config: Config, model: str) -> Layout:
    stacks: dict[str, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for tensor in tensors:
        if found := _IN_STACK.match(tensor.name):
            stacks[found[1]][int(found[2])].append(tensor)
    prefix = _decoder_stack(stacks, config.num_layers, model)
    stack = stacks.pop(prefix)
    layers = [stack.pop(number) for number in range(config.num_layers)]

    # Layers past the stated count predict further tokens, which happens where sampling does.
    drafting = [tensor for layer in stack.values() for tensor in layer]
    embedding, head, everywhere = [], [], []
    for tensor in tensors:
        if (found := _IN_STACK.match(tensor.name)) and found[1] == prefix:
            continue
        if _DRAFT_HEAD.search(tensor.name):
            drafting.append(tensor)
        elif _OTHER_SENSE.search(tensor.name):
            everywhere.append(tensor)
        elif _HEAD.search(tensor.name):
            head.append(tensor)
        elif _EMBEDDING.search(tensor.name):
            embedding.append(tensor)
        else:
            everywhere.append(tensor)

    if not any(len(tensor.shape) > 1 for tensor in everywhere):
        if not embedding and (config.is_untied or not head):
            raise _missing(model, "the token embeddings (such as model.embed_tokens.weight)")
        if not head and config.is_untied:
            raise _missing(model, "lm_head.weight, and its config says that it is not tied")
    has_own_head = config.is_untied and any(len(tensor.shape) > 1 for tensor in head)
    last = head + drafting + ([] if has_own_head and not drafting else embedding)
    layout = Layout(prefix, layers, embedding or head, last, everywhere)
    _check_layers_alike(layout, model)
    return layout


def _decoder_stack(stacks: dict[str, dict[int, list[Tensor]]], count: int, model: str) -> str:
    def weight(prefix: str) -> tuple[bool, bool, int]:
        size = sum(tensor.size for layer in stacks[prefix].values() for tensor in layer)
        is_text = not (_OTHER_SENSE.search(prefix) or _DRAFT_HEAD.search(prefix))
        return is_text, "language_model" in prefix, size

    if not stacks:
        raise UnknownLayout(
            f"{model} has an unknown layout: no tensor has a layer number in its name, "
            "as model.layers.0.mlp.weight does, so it cannot be cut between layers."
        )
    prefix = max(sorted(stacks), key=weight)
    absent = [number for number in range(count) if number not in stacks[prefix]]
    if absent:
        raise UnknownLayout(
            f"{model} has no tensors named {prefix}{absent[0]}.*, though its config.json gives "
            f"{count} layers ({len(absent)} are absent). Either weights are missing, or layers "
            "share their weights and cannot be cut apart."
        )
    return prefix


def _check_layers_alike(layout: Layout, model: str) -> None:
    """Where all layers but one have the same modules and that one has fewer, it lost a tensor.

    vLLM would run with that module's memory left uninitialised.
    """

    def modules(layer: list[Tensor]) -> frozenset[str]:
        parts = (layout.within_layer(tensor).rpartition(".") for tensor in layer)
        return frozenset(module for module, _, leaf in parts if "weight" in leaf)

    kinds = Counter(map(modules, layout.layers))
    if len(kinds) == 2 and len(layout.layers) > 2:
        (usual, _), (odd, count) = kinds.most_common()
        if count == 1 and odd < usual and len(usual - odd) == 1:
            number = next(i for i, layer in enumerate(layout.layers) if modules(layer) == odd)
            name = f"{layout.prefix}{number}.{min(usual - odd)}.weight"
            if number > 0 or "norm" not in name:  # some first layers lean on the embeddings' norm
                raise _missing(model, f"{name}, which every other layer has")


def _missing(model: str, what: str) -> P2PError:
    return P2PError(f"{model} lacks {what}. Copy, download or export the model again.")
