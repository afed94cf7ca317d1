"""The last stage's side of overlap. It samples, so it is the first to know which drafts are wrong.

It skips the windows that follow those, and a draft model grows each tree while the stage is idle.
"""

import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

import msgspec

from p2p.planning.drafting import MODEL_PRIOR, Candidates
from p2p.planning.tree import MIN_REACH, Node, Tree
from p2p.protocol.messages import Result, Step, Suggestion

_TIMES_KEPT = 7
_MAX_PASSES_AT_ONCE = 8

Output = Callable[[], Step | Result | None]


class DraftModel(Protocol):
    def last_position(self, id_: str) -> int:
        """That it has KV cache for."""

    def candidates(self, id_: str, tree: Tree, node: Node) -> tuple[dict[int, float], bool]:
        """The tokens that may follow, best first, with their probabilities; and if by chance."""

    def leave(self, id_: str, tree: Tree) -> None: ...


class Branches:
    def __init__(self, model: DraftModel | None) -> None:
        self.model = model
        self._trees: dict[str, Tree] = {}
        self._odds = Candidates()
        self._passes_s: deque[float] = deque([0.0], maxlen=_TIMES_KEPT)
        self._steps_s: deque[float] = deque(maxlen=_TIMES_KEPT)

    def run(self, step: Step, start: Callable[[Step], Output]) -> Output:
        """Any step. A window is waited for, since the next may turn out to be wasted."""
        ended = [*step.finished, *step.preempted, *(() if step.is_window else step.anchors)]
        for id_ in self._trees.keys() & ended if self._trees else ():
            tree = self._trees.pop(id_)
            if self.model is not None:
                self.model.leave(id_, tree)
        if not step.is_window:
            return start(step)

        [(id_, (position, token))] = step.anchors.items()
        tree = self._trees.get(id_) or self._trees.setdefault(id_, Tree(position, token))
        window = tree.follow(position, [token, *step.drafts.get(id_, ())])
        for node in window.leaf.since(position):
            node.chance = node.chance or MODEL_PRIOR[0]
        if tree.is_wasted(window):
            start(msgspec.structs.replace(step, num_tokens={}, drafts={}, anchors={}))()
            return lambda: Result(step.number, [], [], None, {}, {}, step.times)

        began = time.perf_counter()
        result = start(step)()
        assert isinstance(result, Result)
        self._steps_s.append((ran := time.perf_counter()) - began)
        if tree.advance(window, result.tokens[0], self._odds.judge):
            result.suggestions = self._worth_the_wait()
            result.draft_s = time.perf_counter() - ran
        return lambda: result

    def suggest(self, min_reach: float = MIN_REACH) -> Suggestion | None:
        """One pass of the draft model, where it is the most likely to count."""
        if (model := self.model) is None:
            return None
        best = None
        for id_, tree in self._trees.items():
            last = model.last_position(id_)
            for reach, node in tree.reaches(lambda node: node.is_asked):
                if reach >= min_reach and node.position <= last:
                    best, min_reach = (id_, tree, node), reach
        if best is None:
            return None
        id_, tree, node = best
        began = time.perf_counter()
        probabilities, is_sampled = model.candidates(id_, tree, node)
        self._passes_s.append(time.perf_counter() - began)
        node.is_asked = True
        for rank, (token, probability) in enumerate(probabilities.items()):
            child = node.child(token)
            child.kind = self._odds.kind(rank, probability, is_sampled)
            child.chance = self._odds.chance(child.kind)
        path = [each.token for each in node.since(tree.root.position + 1)]
        chances = {token: node.children[token].chance for token in probabilities}
        return Suggestion(id_, tree.root.position, path, chances)

    def _worth_the_wait(self) -> list[Suggestion]:
        """A draft that goes with this result saves the step that would else be ahead of it."""
        suggestions: list[Suggestion] = []
        while len(suggestions) < _MAX_PASSES_AT_ONCE:
            saved_s = MODEL_PRIOR[0] * statistics.median(self._steps_s)
            min_reach = max(statistics.median(self._passes_s) / saved_s, 0.25)
            if (suggestion := self.suggest(min_reach)) is None:
                break
            suggestions.append(suggestion)
        return suggestions
