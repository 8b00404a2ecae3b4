"""The one record. A group is a prompt with its responses, from the source that makes it to the trainer.

Its tokens are a tree of segments. A segment follows its parent, and attends to its ancestors and itself. It is in the
loss of one response, or of none: a prompt, or what a tool wrote. Here are two responses. The first calls a tool:

    segment  parent  response  tokens
    0        None    None      What is 17 * 23?       0 ─┬─ 1 ── 2 ── 3
    1        0       0         multiply(17, 23)          └─ 4
    2        1       None      391
    3        2       0         It is 391.
    4        0       1         It is 381.

Response 0's *loss tokens* are those of segments 1 and 3. Each field in `per_token` has a row for each loss token,
response by response, and within one in the order of the segments: here 1, 3, 4.

A response is a whole episode. It is the unit of reward, of advantage and of every per-sequence mean, however many
branches it has. If the agent of response 0 had dropped its call from its history, segment 3 would have hung from a
new child of segment 0, and nothing else would change. A preference pair is a root with two children, and a transcript
is a chain.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import msgspec

if TYPE_CHECKING:
    from torch import Tensor

Problem = Literal["timeout", "error"]


class GivenSegment(msgspec.Struct, array_like=True):
    """A `Segment` that the data gives, before it is a tensor."""

    tokens: list[int]
    parent: int | None
    response: int | None


class Prompt(msgspec.Struct, frozen=True):
    """A row of the data."""

    row: int
    """The index over the files, in order."""
    tokens: list[int]
    """Rendered with the chat template and the generation prompt."""
    text: str = ""
    """The last user message, for showing to people."""
    data_source: str = "default"
    ground_truth: Any = None
    """This and `extra_info` are packed: `tailrace.system.values.unpack` gives them as they were stored."""
    extra_info: dict[str, Any] = {}
    messages: list[dict[str, Any]] = []
    """With `tools`, what `tokens` was rendered from."""
    tools: list[Any] | None = None
    responses: list[str] = []
    """Responses that the data gives."""
    images: list[bytes] = []
    """Encoded image files, in order. In `tokens` each has its placeholder, expanded as the model's processor does."""
    image_spans: list[tuple[int, int]] = []
    """The `start` and the `stop` of each as an `Image`."""
    plain: bool = False
    """Whether the row's prompt is text, and not a list of messages."""
    columns: dict[str, Any] = {}
    """The row's other columns, packed, where `ground_truth` and `extra_info` do not have them as they were stored."""
    segments: list[GivenSegment] = []
    """The whole tree of a transcript or a pair. `responses` then has the text of what follows `tokens`."""

    def placed_images(self) -> tuple["Image", ...]:
        return tuple(Image(file, *span) for file, span in zip(self.images, self.image_spans, strict=True))


Fork = Literal["tools", "system", "edited", "history", "repeated"]
"""Why an agent's call did not go on from an earlier one: it had other tools, or another system prompt; it sent back one
of the model's turns changed; it changed or dropped another message; or it asked what it had asked before."""


class Entry(msgspec.Struct, omit_defaults=True):
    """A message in an agent's episode. The entries are a tree, which branches where the agent rewrote its history."""

    parent: int | None
    """The index of the message before it."""
    message: dict[str, Any]
    """As a chat template takes it."""
    tokens: int = 0
    """How many the model sampled for it. It is 0 for a message that the agent wrote."""
    temperature: float | None = None
    truncated: bool = False
    fork: Fork | None = None
    """It is set on the first entry of each branch but the first."""


class AgentResult(msgspec.Struct, omit_defaults=True):
    """What the user's agent returned, or how it failed. It has a reward or a text, or neither."""

    reward: float | None = None
    extras: dict[str, float] = {}
    notes: dict[str, str] = {}
    text: str | None = None
    problem: Problem | None = None
    provoked: bool = False
    reason: str = ""
    """What went wrong, with no secret in it."""


class Episode(msgspec.Struct):
    """What happened in a response of several turns."""

    turns: list[str] = []
    """What the model itself wrote."""
    calls: int = 0
    errors: int = 0
    timeouts: int = 0
    """Of the calls."""
    reward: float = 0.0
    """The sum of the environment's."""
    problem: Problem | None = None
    """How the environment or the agent failed, if it did."""
    provoked: bool = False
    """Whether the environment hung or crashed in `step`, or the agent did, on what the model wrote."""

    conversation: list[Entry] = []
    """This and the rest are for an agent's episode. It has one of `turns` for each call that it made of the model."""
    result: AgentResult | None = None
    forks: dict[Fork, int] = {}
    """How many of those calls began a new branch, by cause."""
    context_tokens: int = 0
    """The sum of those calls' prompts."""
    reused_tokens: int = 0
    """How many of those were an earlier call's own tokens, and so were not rendered again."""


class Transcript(msgspec.Struct):
    """An episode as chat messages, for the reward."""

    prompt: list[dict[str, Any]]
    """With the environment's first observation."""
    completion: list[dict[str, Any]] = []
    """The model's turns, and the replies between them."""


class Response(msgspec.Struct, kw_only=True):
    """What is known of a response as a whole. The source fills in the first part, and the reward stage the second."""

    length: int = 0
    """In tokens, with those of tools and the environment."""
    truncated: bool = False
    """Whether it was cut off at the token limit."""
    greedy: bool = False
    """Whether it is ReMax's baseline, which is scored like the others. It is not trained on, and not in their means."""
    versions: list[tuple[int, int]] = []
    """The weights that sampled its loss tokens, as runs of (version, number of tokens)."""
    episode: Episode | None = None
    text: str = ""
    spans: list[tuple[int | None, int]] = []
    """The text as runs of (version, number of characters). What a tool or the environment wrote has no version."""
    starts_in_thoughts: bool = False
    """Whether the rendered prompt opened `<think>`, so that the text lacks that tag."""
    transcript: Transcript | None = None

    reward: float | None = None
    extras: dict[str, float] = {}
    notes: dict[str, str] = {}
    """The text that came with the score, such as a judge's reason."""
    problem: Problem | None = None
    """Why the scorer gave no score."""
    imputed: bool = False
    """Whether it has no score, and `reward.missing` gave it its reward."""

    @property
    def is_sample(self) -> bool:
        """False for an agent's episode that never called the model. It has no token or reward, and is in no mean."""
        return self.episode is None or bool(self.episode.turns)

    @property
    def accuracy(self) -> float | None:
        """As the scorer reports it, since a shaped reward can differ among responses that are all wrong."""
        if self.reward is None or self.imputed:
            return None
        return self.extras.get("acc", self.extras.get("score", self.reward))


@dataclass(frozen=True, eq=False)
class Media:
    """One image as the language model takes it from the vision tower, wherever it stands.

    It has n tokens, over L positions: some models write text between its tiles. Positions count from its first token.
    """

    places: "Tensor"
    """[n]: the positions of its tokens."""
    reach: "Tensor"
    """[n]: the last position that each sees. It is past its own where an image attends both ways, as in Gemma 3."""
    features: "Tensor"
    """[n, depth, H]: each one's embedding, and then what is added to it after each of the first layers (Qwen3-VL)."""
    shifts: "Tensor"
    """[axes, L + 1]: what it adds to the rotary position of each token, and last to those of all later tokens. It is 0
    but for M-RoPE, which has three axes and gives an image fewer positions than tokens."""


@dataclass(frozen=True, eq=False)
class Image:
    """An image at its place on a path. Only here does an image token stand for one: a sampled one is mere text."""

    file: bytes
    start: int
    stop: int
    """Its first token has the position `start`, counted from the root, and its last is the one before `stop`."""
    media: Media | None = None
    """What the tower has made of it, once it is encoded."""


@dataclass(frozen=True, eq=False)
class Segment:
    tokens: "Tensor"
    """[n], with n at least 1."""
    parent: int | None = None
    """The index of an earlier segment, or None for a root. A root is in no loss: nothing predicts its first token."""
    response: int | None = None
    """The index of the response in whose loss it is."""
    images: tuple[Image, ...] = ()
    """Those whose first token it has."""


@dataclass(eq=False)
class Group:
    """A stage reads only the parts that it needs. The supervisor, for one, never has the segments."""

    prompt: Prompt
    responses: list[Response] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    per_token: dict[str, "Tensor"] = field(default_factory=dict)
    """Such as `rollout_logprobs`. `run/stages.py` says which stage adds which."""
    masks: "Tensor | None" = None
    """For sampling-mask replay, the bytes of all the masks. They differ in length, so the per-token field `mask_span`
    has the start and the stop of each token's."""

    def add_segment(self, tokens: "Tensor", parent: int | None = None, response: int | None = None) -> int:
        """Add a segment, and return its index."""
        if not len(tokens) or (parent is None and response is not None):
            raise ValueError("a segment needs a token, and one that is in a loss needs a parent")
        self.segments.append(Segment(tokens, parent, response))
        return len(self.segments) - 1

    def add_images(self, images: Sequence[Image]) -> None:
        """Give each image to the segments that have its first token, which is at the same place on every path."""
        stops: dict[int | None, int] = {None: 0}
        for index, segment in enumerate(self.segments):
            start = stops[segment.parent]
            stop = stops[index] = start + len(segment.tokens)
            if own := tuple(image for image in images if start <= image.start < stop):
                self.segments[index] = replace(segment, images=own)

    def path(self, segment: int) -> list[int]:
        """Return the segments from the root down to this one."""
        found = [segment]
        while (parent := self.segments[found[-1]].parent) is not None:
            found.append(parent)
        return found[::-1]

    def loss_segments(self) -> list[list[int]]:
        """Return the segments of each response's loss. End to end, they give the order of the rows of `per_token`."""
        found: list[list[int]] = [[] for _ in self.responses]
        for index, segment in enumerate(self.segments):
            if segment.response is not None:
                found[segment.response].append(index)
        return found

    def loss_lengths(self) -> list[int]:
        """Return each response's number of loss tokens, by which a field of `per_token` splits."""
        return [sum(len(self.segments[index].tokens) for index in own) for own in self.loss_segments()]

    def versions(self) -> list[int]:
        """Return every version that sampled some of it."""
        return [version for response in self.responses for version, _ in response.versions]

    def without_greedy(self) -> "Group":
        """Return the prompt and the responses that were sampled, with no tokens."""
        return Group(self.prompt, [response for response in self.responses if not response.greedy])

    def has_signal(self) -> bool:
        """Whether some responses are more right than others, or `reward.missing` has set one apart from the rest."""
        if len({response.accuracy for response in self.responses} - {None}) > 1:
            return True
        scores = [each.reward for each in self.responses if each.reward is not None and not each.imputed]
        imputed = [each.reward for each in self.responses if each.reward is not None and each.imputed]
        return bool(scores) and any(not min(scores) <= reward <= max(scores) for reward in imputed)
