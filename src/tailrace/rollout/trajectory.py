"""A response while a source makes it, and the record that a group of them becomes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise

import numpy as np
import torch

from tailrace.engine.interface import Completion
from tailrace.engine.sampler import Distribution
from tailrace.group import Episode, Group, Prompt, Response, Transcript


@dataclass
class Trajectory:
    """A chain of the model's turns and of what it is told between them. It follows the group's prompt."""

    episode: Episode | None = None
    tokens: list[int] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)
    """For each token, whether the model wrote it. The next four lists cover only those."""
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    experts: list[torch.Tensor] = field(default_factory=list)
    """Only for routing replay."""
    distributions: list[Distribution] = field(default_factory=list)
    """Only for sampling-mask replay and score centering."""
    truncated: bool = False
    greedy: bool = False
    transcript: Transcript | None = None

    def add_turn(self, turn: Completion) -> None:
        self.tokens += turn.tokens
        self.loss_mask += [True] * len(turn.tokens)
        self.logprobs += turn.logprobs
        self.versions += turn.versions
        self.experts += turn.experts
        self.distributions += turn.distributions
        self.truncated = not turn.stopped

    def add_observation(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.loss_mask += [False] * len(tokens)

    def begin_with(self, tokens: list[int]) -> None:
        """Put an observation before all the rest."""
        self.tokens[:0] = tokens
        self.loss_mask[:0] = [False] * len(tokens)


def as_group(prompt: Prompt, shared: list[int], trajectories: list[Trajectory]) -> Group:
    """Return the record: segment 0 has the `shared` tokens, and a chain of segments hangs from it for each response."""
    group = Group(prompt)
    root = group.add_segment(torch.tensor(shared, dtype=torch.int32))
    for index, trajectory in enumerate(trajectories):
        parent, start = root, 0
        for sampled, run in groupby(trajectory.loss_mask):
            end = start + len(list(run))
            tokens = torch.tensor(trajectory.tokens[start:end], dtype=torch.int32)
            parent = group.add_segment(tokens, parent, index if sampled else None)
            start = end
        response = Response(
            length=len(trajectory.tokens),
            truncated=trajectory.truncated,
            greedy=trajectory.greedy,
            versions=[(version, len(list(run))) for version, run in groupby(trajectory.versions)],
            episode=trajectory.episode,
            transcript=trajectory.transcript,
        )
        group.responses.append(response)
    logprobs = [logprob for trajectory in trajectories for logprob in trajectory.logprobs]
    group.per_token["rollout_logprobs"] = torch.tensor(logprobs)
    if experts := [own for trajectory in trajectories for own in trajectory.experts]:
        group.per_token["routed_experts"] = torch.stack(experts)
    elif not logprobs:  # every episode failed at its start. A row that lacks a field would never be complete
        group.per_token["routed_experts"] = torch.zeros(0, dtype=torch.int16)
    distributions = [own for trajectory in trajectories for own in trajectory.distributions]
    if distributions or not logprobs:
        add_distributions(group, distributions)
    return group


def add_distributions(group: Group, distributions: Sequence[Distribution]) -> None:
    """Add what the sampler recorded at each of the group's loss tokens, of which there may be none."""
    masks = [own.mask for own in distributions]
    group.masks = torch.from_numpy(np.frombuffer(b"".join(masks), np.uint8).copy())
    group.per_token["mask_span"] = torch.tensor(list(pairwise(accumulate(map(len, masks), initial=0))))
    group.per_token["rollout_kept_logprobs"] = torch.tensor([own.logprob for own in distributions])
    if all(len(own.topk_ids) for own in distributions):
        group.per_token["rollout_topk_ids"] = torch.from_numpy(np.array([own.topk_ids for own in distributions]))
        group.per_token["rollout_topk_logprobs"] = torch.from_numpy(np.array([o.topk_logprobs for o in distributions]))
