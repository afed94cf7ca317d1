"""A request's drafts as a tree, whose paths go round the ring one behind another.

A *window* is a run of tokens on one path, at fixed positions. Stages run windows in order, and each
writes over the KV cache of those before it. So a branch needs no cache of its own: its window
begins where it parts from the path that the stages hold.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# A draft that is less likely than this to count is neither made nor sent.
MIN_REACH = 0.02


@dataclass(slots=True, eq=False)
class Node:
    token: int
    position: int
    parent: "Node | None" = None
    children: dict[int, "Node"] = field(default_factory=dict)
    chance: float = 0.0  # that it is the token after its parent
    kind: int | None = None  # what that chance was read from, by whoever learns from the outcome
    is_asked: bool = False  # whether a drafter has given its children
    due: float = 0.0  # when the token after it should be back, if it has been sent

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node(token, self.position + 1, self)
        return self.children[token]

    def down(self, tokens: Iterable[int]) -> "Node":
        node = self
        for token in tokens:
            node = node.child(token)
        return node

    def since(self, position: int) -> list["Node"]:
        """Its path, from that position to itself."""
        path: list[Node] = []
        node: Node | None = self
        while node is not None and node.position >= position:
            path.append(node)
            node = node.parent
        return path[::-1]

    def back_to(self, position: int) -> "Node":
        return self.since(position)[0] if position < self.position else self

    def shared_with(self, other: "Node") -> "Node":
        """The last node of both their paths."""
        one, other = self.back_to(other.position), other.back_to(self.position)
        while one is not other and one.parent and other.parent:
            one, other = one.parent, other.parent
        return one


class Window(NamedTuple):
    start: int
    leaf: Node

    @property
    def tokens(self) -> list[int]:
        return [node.token for node in self.leaf.since(self.start)]

    def checks(self, node: Node) -> bool:
        """Whether it samples the token after that node."""
        return self.start <= node.position and self.leaf.back_to(node.position) is node


class Tree:
    """The root is the request's last true token."""

    def __init__(self, position: int, token: int) -> None:
        self.origin = Node(-1, position - 1)  # stands for all that came before
        self.root = self.origin.child(token)
        self.held = self.origin  # the path whose KV the stages hold after the last window

    @property
    def settled(self) -> int:
        """The positions whose KV no window will write again."""
        return min(self.held.shared_with(self.root).position + 1, self.root.position)

    def follow(self, start: int, tokens: Sequence[int]) -> Window:
        """On a stage: note a window that has come."""
        self.held = self.held.back_to(start - 1).down(tokens)
        return Window(start, self.held)

    def is_wasted(self, window: Window) -> bool:
        """Whether each of its tokens is known to be wrong, or to follow a wrong one."""
        shared = window.leaf.shared_with(self.root)
        return shared is not self.root and shared.position < window.start

    def advance(
        self, window: Window, sampled: Sequence[int], learn: Callable[[int, bool], None]
    ) -> list[Node]:
        """Take in what a window sampled, up to its first wrong draft. Returns the new true nodes.

        `learn` is given the kind of each draft that this judges, and whether it was right.
        """
        if not window.checks(self.root):
            return []
        gained = []
        for token in sampled[self.root.position - window.start :]:
            for draft in self.root.children.values():
                if draft.kind is not None:
                    learn(draft.kind, draft.token == token)
            gained.append(right := self.root.child(token))
            self.root.children, self.root = {token: right}, right
        return gained

    def reaches(self, goes_on: Callable[[Node], object]) -> Iterator[tuple[float, Node]]:
        """The first node on each path at which `goes_on` fails, after the chance that it counts."""
        open_nodes = [(1.0, self.root)]
        while open_nodes:
            reach, node = open_nodes.pop()
            if not goes_on(node):
                yield reach, node
                continue
            for child in node.children.values():
                if reach * child.chance >= MIN_REACH:
                    open_nodes.append((reach * child.chance, child))
