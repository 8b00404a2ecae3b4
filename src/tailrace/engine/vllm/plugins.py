"""What vLLM is told to import into each of its workers: a logits processor and a worker extension."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.v1.sample.logits_processor import BatchUpdate, LogitsProcessor, process_dict_updates

from tailrace.engine.sampler import Sampling, draws, sample_each
from tailrace.engine.vllm.sweeper import mark_shared_memory
from tailrace.engine.vllm.weights import Place, read_shared, without_ties

mark_shared_memory()  # a rank imports this file before it makes any


class Sampler(LogitsProcessor):  # type: ignore[misc]
    """Draws each token as the built-in engine does, and leaves vLLM just that one, its log-probability as its logit.

    vLLM's own log-probabilities are from before the temperature or after top-k and top-p. The trainer's are from
    between the two.
    """

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self._rows: dict[int, _Row] = {}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(self._rows, batch_update, lambda params, _, written: _Row(params, written))

    def apply(self, logits: Tensor) -> Tensor:
        if not self._rows:  # vLLM is warming up
            return logits
        rows = [self._rows[index] for index in range(len(logits))]
        uniforms = torch.tensor([row.draw() for row in rows], device=logits.device)
        tokens, logprobs = sample_each(logits, uniforms, [row.sampling for row in rows])
        for drawn in (tokens, logprobs):  # every rank goes on from its own token, and their rounding may differ
            get_tp_group().broadcast(drawn)
        return logits.fill_(-torch.inf).scatter_(1, tokens[:, None], logprobs[:, None])


class _Row:
    def __init__(self, params: SamplingParams, written: list[int]) -> None:
        """vLLM adds to `written`."""
        self.sampling = Sampling(**params.extra_args["sampling"])
        self._source = draws(params.extra_args["seed"], params.extra_args["drawn"])
        self._written, self._drawn = written, list[float]()

    def draw(self) -> float:
        """The same until a token is written: vLLM also samples after each chunk of a prompt, and discards that."""
        self._drawn += islice(self._source, len(self._written) + 1 - len(self._drawn))
        return self._drawn[-1]


class Loader:
    def load_shared_weights(self: Any, folder: str, path: str, places: dict[str, Place]) -> None:
        modules = self.get_model().named_modules(remove_duplicate=False)
        if not any(name.endswith("lm_head") for name, _ in modules):  # Gemma 2 computes with its embedding
            places = without_ties(places)
        with set_current_vllm_config(self.vllm_config):  # vllm-ascend's worker does not do this itself
            tensors = read_shared(Path(folder), path, places)
            if self.vllm_config.model_config.hf_config.model_type == "gpt_oss":
                _reload_gpt_oss(self, dict(tensors))
            else:
                self.reload_weights(weights_iterator=tensors)


def _reload_gpt_oss(worker: Any, tensors: dict[str, Tensor]) -> None:
    """vLLM would copy its stacked experts and its sinks into tensors that, during a reload, have no memory."""

    def one_expert_at_a_time() -> Iterator[tuple[str, Tensor]]:
        for key, tensor in tensors.items():
            layer, stacked, part = key.partition(".experts.")
            if stacked:
                yield from ((f"{layer}.experts.{number}.{part}", expert) for number, expert in enumerate(tensor))
            else:
                yield key, tensor

    sinks = [(key, tensors.pop(key)) for key in list(tensors) if key.endswith(".sinks")]
    worker.reload_weights(weights_iterator=one_expert_at_a_time())
    with torch.no_grad():
        worker.get_model().load_weights(sinks)
