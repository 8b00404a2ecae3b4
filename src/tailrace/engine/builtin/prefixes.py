"""The prefix cache: a radix tree of the engine's sequences, whose nodes hold KV slots. It has no tensors.

A sequence is a leaf, and its tokens are those on its path from the top. Here are two groups with one system prompt:

    "Be brief." ─┬─ "2+2?" ─┬─ "It is" ─┬─ ""
                 │          │           └─ ""
                 │          └─ "4"
                 └─ "3+3?" ─┬─ ""
                            └─ ""

A sequence enters the tree as it is added, before any of it is computed, so those that arrive together share as well.
Empty leaves all sample from their parent's last hidden state. Those that draw the same token stay together, as the two
below "It is" have, and are one row of each step until they part.

A node lasts only while a sequence passes through it. An engine that has no sequences therefore remembers nothing, and
what it did earlier cannot change how it batches or rounds.

A slot holds one token's keys and values for all the layers that share a window, and each window has a pool of its own.
A model with recurrent layers also has a pool of states. A node holds one, which is that after its last computed token.

Image tokens all have one id, whatever they show. So the tree has a negative number in place of each, which tells the
images apart by content. Tokens that see each other both ways have the same number, and are computed in one step.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tailrace.group import Image

Window = int | None
Slots = NDArray[np.int64]


class SlotPool:
    """A stack of free slots. The last freed is the first reused, so memory that is not needed is never touched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.free = capacity
        self._stack = np.arange(capacity)[::-1].copy()

    def take(self, count: int) -> Slots:
        self.free -= count
        return self._stack[self.free : self.free + count][::-1]

    def give(self, slots: Slots) -> None:
        self._stack[self.free : self.free + len(slots)] = slots[::-1]
        self.free += len(slots)


@dataclass(eq=False, repr=False)
class Node:
    """A run of tokens. None of them is computed until all of its parent's are."""

    tokens: list[int] = field(default_factory=list)
    parent: "Node | None" = None
    """It is None at the top of the tree."""
    children: list["Node"] = field(default_factory=list)
    offset: int = 0
    """The position of the first token."""
    computed: int = 0
    """How many of the tokens have been through the model."""
    slots: dict[Window, Slots] = field(default_factory=dict)
    """For each window, the slots of the latest computed tokens: all of them, or as many as can still be seen."""
    shareable: bool = True
    """Whether a new response may begin on it. It may not if older weights computed any of it."""
    state: int | None = None
    """Its slot in the pool of states."""
    images: tuple[Image, ...] = ()
    """Those of some sequence through it. As far as its last token, all such sequences have the same."""
    sampled: bool = False
    """Whether several sequences drew its last token. It then ends by chance, and not where a request may branch off."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def block_at(self, index: int) -> range:
        """Return the tokens that must be computed in the same step as the one at this index."""
        start, stop, token = index, index + 1, self.tokens[index]
        while token < 0 and start > 0 and self.tokens[start - 1] == token:
            start -= 1
        while token < 0 and stop < len(self.tokens) and self.tokens[stop] == token:
            stop += 1
        return range(start, stop)

    def latest(self, count: int) -> range:
        """Return the positions of the last `count` computed tokens."""
        end = self.offset + self.computed
        return range(end - count, end)

    def path(self) -> list["Node"]:
        """Return the nodes from the top of the tree down to this one."""
        nodes = [self]
        while (parent := nodes[-1].parent) is not None:
            nodes.append(parent)
        return nodes[::-1]

    def all_tokens(self) -> list[int]:
        return [token for node in self.path() for token in node.tokens]


@dataclass(eq=False, repr=False)
class Sequence(Node):
    """A leaf. It has the tokens that it shares with no other, which may be none, and grows by those it samples."""

    under_way: bool = False
    """Whether its response has sampled a token, in this turn or an earlier one."""
    finished: bool = False
    """A finished one is held for a later turn, and keeps its slots until others need them."""


class PrefixTree:
    def __init__(self, capacities: Mapping[Window, int], states: int = 0) -> None:
        self.states = SlotPool(states)
        self.pools = {window: SlotPool(capacity) for window, capacity in capacities.items()}
        self._top: list[Node] = []

    def nodes(self) -> Iterator[Node]:
        stack = list(self._top)
        while stack:
            yield (node := stack.pop())
            stack += node.children

    def insert(self, sequence: Sequence, tokens: list[int], own: Collection[Node] = ()) -> None:
        """Hang a sequence below the longest prefix that it can share.

        `own` are the nodes of its response's previous turn. It prefers them, and takes them even if they are old.
        """
        parent, start = None, 0
        while start < len(tokens):
            alike = [node for node in self._children(parent) if node.tokens and node.tokens[0] == tokens[start]]
            choices = [node for node in alike if node in own] or [node for node in alike if node.shareable]
            lengths = [_usable(node, tokens) for node in choices]
            if not any(lengths):
                break
            length = max(lengths)
            parent = choices[lengths.index(length)]
            if length < len(parent.tokens) or isinstance(parent, Sequence):
                parent = self._split(parent, length)
            start += length
        self._hang(sequence, parent, tokens[start:])

    def insert_alone(self, sequence: Sequence, tokens: list[int]) -> None:
        """Put a sequence in as a single node, which shares nothing."""
        self._hang(sequence, None, tokens)
        sequence.shareable = False

    def extend(self, node: Node, drawn: Mapping[Sequence, int]) -> None:
        """Add the token that each sequence drew from the node's last hidden state. Those that agree share it."""
        if isinstance(node, Sequence):
            node.tokens.append(drawn[node])
            return
        agreeing: dict[int, list[Sequence]] = defaultdict(list)
        for sequence, token in drawn.items():
            agreeing[token].append(sequence)
        node.children = [child for child in node.children if child not in drawn]
        for token, sequences in agreeing.items():
            if len(sequences) == 1:
                self._hang(sequences[0], node, [token])
                continue
            shared = node
            if node.children or len(agreeing) > 1:
                shared = Node()
                self._hang(shared, node, [])
            shared.tokens.append(token)
            shared.images = sequences[0].images  # it may have had those of a longer request, which has gone
            shared.sampled = True
            for sequence in sequences:
                self._hang(sequence, shared, [])

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, with every node that no other passes through."""
        for node in reversed(sequence.path()):
            if node.children:
                if len(node.children) == 1 and (node.sampled or not node.children[0].computed):
                    self._merge(node, node.children[0])
                break
            self.evict(node)
            self._children(node.parent).remove(node)

    def evict(self, node: Node) -> None:
        """Free a node's slots. It keeps its place, and is computed again if it is needed."""
        for window, slots in node.slots.items():
            self.pools[window].give(slots)
        if node.state is not None:
            self.states.give(np.array([node.state]))
        node.slots, node.state = {}, None
        node.computed = 0
        node.shareable = True

    def allot(self, node: Node, count: int) -> None:
        """Give slots to a node's next tokens, which count as computed from here on."""
        for window, pool in self.pools.items():
            held = node.slots.get(window, np.empty(0, np.int64))
            node.slots[window] = np.concatenate([held, pool.take(count)])
        if self.states.capacity and node.state is None:
            node.state = int(self.states.take(1)[0])
        node.computed += count

    def slide(self, node: Node) -> None:
        """Free the slots that no token after the node's computed ones can see."""
        for window, slots in node.slots.items():
            if window is not None and (passed := len(slots) - (window - 1)) > 0:
                self.pools[window].give(slots[:passed])
                node.slots[window] = slots[passed:]

    def _children(self, parent: Node | None) -> list[Node]:
        return parent.children if parent else self._top

    def _hang(self, node: Node, parent: Node | None, tokens: list[int]) -> None:
        node.tokens = tokens
        node.parent = parent
        node.offset = parent.offset + len(parent.tokens) if parent else 0
        self._children(parent).append(node)

    def _split(self, node: Node, length: int) -> Node:
        """Move a node's first tokens into a new parent, and return that."""
        upper = Node(node.tokens[:length], node.parent, [node], node.offset)
        upper.shareable, upper.images = node.shareable, node.images
        if node.computed <= length:
            upper.computed, node.computed = node.computed, 0
            upper.slots, node.slots = node.slots, {}
            upper.state, node.state = node.state, None
            node.shareable = True
        else:
            upper.computed, node.computed = length, node.computed - length
            upper.slots = {window: slots[:length] for window, slots in node.slots.items()}
            node.slots = {window: slots[length:] for window, slots in node.slots.items()}
        siblings = self._children(node.parent)
        siblings[siblings.index(node)] = upper
        node.tokens = node.tokens[length:]
        node.parent = upper
        node.offset += length
        return upper

    def _merge(self, upper: Node, node: Node) -> None:
        """Join a parent to its only child, which frees the window and the state that it kept for other branches.

        So turn after turn stays one node, and so does the last response of those that began alike.
        """
        siblings = self._children(upper.parent)
        siblings[siblings.index(upper)] = node
        node.tokens = upper.tokens + node.tokens
        node.parent, node.offset = upper.parent, upper.offset
        node.shareable = upper.shareable
        if not node.computed:
            node.computed, node.slots, node.state = upper.computed, upper.slots, upper.state
            return
        node.computed += upper.computed
        node.slots = {window: np.concatenate([upper.slots[window], slots]) for window, slots in node.slots.items()}
        self.slide(node)
        upper.slots = {}
        self.evict(upper)


def _usable(node: Node, tokens: list[int]) -> int:
    """Count the node's first tokens that a sequence with these tokens can share, given that it shares the parent."""
    ahead = tokens[node.offset : node.offset + len(node.tokens)]
    length = len(ahead)
    if ahead != node.tokens[:length]:
        length = next(place for place, token in enumerate(ahead) if token != node.tokens[place])
    if node.offset + length == len(tokens) and length <= node.computed:
        length -= 1  # sampling needs the last token's hidden state, and only its keys and values were kept
    if length < node.computed and node.state is not None:
        return 0  # the state that a branch here would start from was not kept
    if length < node.computed and any(len(slots) < node.computed for slots in node.slots.values()):
        return 0  # the keys that a branch here would see have left the window
    return length
