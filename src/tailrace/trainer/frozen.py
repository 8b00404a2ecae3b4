"""A frozen model that says how likely it finds the student's tokens: a teacher, or the reference."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tailrace.algorithms.divergences import bucketed, kl
from tailrace.config.settings import Settings
from tailrace.model.head import chunks
from tailrace.trainer.batches import Group, Response, forward, micro_batches, responses_of


class FrozenModel:
    def __init__(self, model: PreTrainedModel, settings: Settings, vocabulary: int) -> None:
        """`vocabulary` is the student's number of logits. Models that share a tokenizer often pad it differently."""
        self.model, self._vocabulary = model, vocabulary
        self._temperature, self._budget = settings.rollout.temperature, settings.train.micro_batch_tokens

    @torch.inference_mode()
    def score(self, group: Group, top_k: int = 0) -> list[Tensor]:
        """For the N sampled tokens, in order: their log-probabilities, [N]. With `top_k`, also the likeliest ids,
        [N, k], and the log-probabilities of those and of all the rest, [N, k + 1]."""
        found: dict[Response, tuple[Tensor, ...]] = {}
        for batch in micro_batches([group], self._budget):
            parts = []
            for logprobs, targets in self._distributions(self.model, batch):
                parts.append([logprobs.gather(1, targets[:, None])[:, 0]])
                if top_k:
                    ids = logprobs.topk(min(top_k, self._vocabulary)).indices
                    parts[-1] += [ids.int(), bucketed(logprobs, ids)]
            responses = responses_of(batch)
            columns = [
                torch.cat(column).cpu().split([a.length for a in responses]) for column in zip(*parts, strict=True)
            ]
            found |= dict(zip(responses, zip(*columns, strict=True), strict=True))
        return [torch.cat(column) for column in zip(*(found[response] for response in group.responses), strict=True)]

    @torch.inference_mode()
    def divergence(self, student: PreTrainedModel, groups: Iterable[Group]) -> float:
        """KL(student || teacher) over the whole vocabulary, summed over the sampled tokens."""
        return sum(
            float(kl(learnt, taught.to(learnt.device)).sum())
            for batch in micro_batches(groups, self._budget)
            for (learnt, _), (taught, _) in zip(
                self._distributions(student, batch), self._distributions(self.model, batch), strict=True
            )
        )

    def _distributions(self, model: PreTrainedModel, batch: list[Group]) -> Iterator[tuple[Tensor, Tensor]]:
        """Chunk by chunk: log-probabilities over the student's vocabulary, and the targets."""
        hidden, targets = forward(model, batch)
        for rows in chunks(hidden):
            logits = model.lm_head(hidden[rows])[:, : self._vocabulary].float() / self._temperature
            if missing := self._vocabulary - logits.shape[1]:  # each is as unlikely as the least likely that it has
                logits = torch.cat([logits, logits.amin(1, keepdim=True).expand(-1, missing)], 1)
            yield logits.log_softmax(1), targets[rows]
