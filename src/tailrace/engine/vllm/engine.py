"""Groups and turns as vLLM's requests.

vLLM's scheduler runs in this process and computes only within `step`. So nothing is in flight when weights change, and
the version of each token is known, not inferred.
"""

import dataclasses
import difflib
import math
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch

from tailrace.config.settings import Settings
from tailrace.engine.interface import Request, Response
from tailrace.engine.memory import context_tokens
from tailrace.engine.sampler import Sampling
from tailrace.engine.vllm.options import engine_arguments, set_environment
from tailrace.engine.vllm.sweeper import Sweeper
from tailrace.engine.vllm.weights import CpuWeights
from tailrace.errors import Diverged, InputError, RunError

_CHECKED_TOKENS = 8
_TOLERANCES = {torch.float32: 0.02, torch.bfloat16: 0.5}  # far above rounding, and below what a wrong layout gives


@dataclasses.dataclass
class _Group:
    request: Request
    responses: list[Response]
    unfinished: int


class VllmEngine:
    def __init__(
        self,
        folder: Path,
        stop_tokens: Collection[int],
        sampling: Sampling,
        settings: Settings,
        *,
        dtype: torch.dtype,
        kv_bytes: int,
    ) -> None:
        self._stop_tokens, self._sampling, self._context = stop_tokens, sampling, context_tokens(settings)
        self._groups: dict[int, _Group] = {}
        self._running: dict[str, tuple[_Group, int]] = {}  # by vLLM's name for the turn
        self._finished: list[_Group] = []
        self._names = map(str, count())
        self.turns: deque[tuple[Request, int, Response]] = deque()
        self.version = self.sampled_tokens = 0
        self._weights, self._sweeper = CpuWeights(folder, dtype, settings.lora), Sweeper()
        arguments = engine_arguments(folder, settings, dtype, kv_bytes, tied=self._weights.tied)
        self._vllm = _start(arguments, self._sweeper.folder)
        self._sweeper.started()
        try:
            self._reload()
            self._check_agreement()
        except BaseException:
            self.close()
            raise

    @property
    def groups(self) -> int:
        return len(self._groups)

    @property
    def busy(self) -> bool:
        return bool(self._running or self._finished)

    def add(self, request: Request) -> None:
        if (needed := len(request.prompt) + request.max_tokens) > self._context:
            raise InputError(
                f"a prompt of {len(request.prompt)} tokens with an answer of {request.max_tokens} needs {needed} "
                f"positions, and vLLM has {self._context}: raise data.max_prompt_tokens"
            )
        group = self._groups[request.id] = _Group(request, request.new_responses(), request.group_size)
        for index in range(request.group_size):
            self._begin_turn(group, index)

    def reply(self, request_id: int, index: int, tokens: list[int] | None) -> None:
        group = self._groups[request_id]
        if group.responses[index].goes_on_after(tokens, group.request.max_tokens):
            self._begin_turn(group, index)
        else:
            self._end(group)

    def prepare(self, version: int, changes: dict[str, Any]) -> Callable[[], None]:
        """Responses under way go on, once the new weights have computed their keys and values again."""
        self._weights.apply(changes)

        def swap() -> None:
            self._reload()
            self.version = version

        return swap

    def step(self) -> list[tuple[Request, list[Response]]]:
        for output in self._vllm.step() if self._running else ():
            self._take(output)
        finished, self._finished = self._finished, []
        for group in finished:
            del self._groups[group.request.id]
        return [(group.request, group.responses) for group in finished]

    def close(self) -> None:
        """A worker has no need of this: all goes with its process."""
        self._vllm.engine_core.shutdown()
        self._weights.close()
        self._sweeper.close()

    def _begin_turn(self, group: _Group, index: int) -> None:
        request, response = group.request, group.responses[index]
        room = request.max_tokens - len(response.tokens)
        tokens, seed = request.prompt + response.tokens, request.seed_of(index)
        name = self._submit(tokens, room, self._sampling, self._stop_tokens, seed, drawn=len(response.logprobs))
        self._running[name] = group, index

    def _submit(
        self, tokens: list[int], room: int, sampling: Sampling, stops: Collection[int], seed: str = "", drawn: int = 0
    ) -> str:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(
            temperature=0,  # the logits processor leaves it one token to take
            extra_args={"sampling": dataclasses.asdict(sampling), "seed": seed, "drawn": drawn},
            logprobs=0,
            max_tokens=room,
            stop_token_ids=list(stops),
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        self._vllm.add_request(name := next(self._names), {"type": "token", "prompt_token_ids": tokens}, params)
        return name

    def _take(self, output: Any) -> None:
        group, index = self._running[output.request_id]
        response = group.responses[index]
        for token, logprob in self._read(output):
            response.write(token, logprob, self.version, self._stop_tokens)
            self.sampled_tokens += 1
        if output.finished:
            del self._running[output.request_id]
            if response.stopped and group.request.multi_turn:
                self.turns.append((group.request, index, response))
            else:
                self._end(group)

    def _read(self, output: Any) -> Iterator[tuple[int, float]]:
        (new,) = output.outputs
        if output.finished and new.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM gave up a response, with the reason {new.finish_reason!r}")
        for token, entries in zip(new.token_ids, new.logprobs, strict=True):
            if not math.isfinite(logprob := entries[token].logprob):
                raise Diverged(f"the weights of version {self.version} give NaN logits")
            yield token, logprob

    def _end(self, group: _Group) -> None:
        group.unfinished -= 1
        if not group.unfinished:
            self._finished.append(group)

    def _reload(self) -> None:
        self._vllm.collective_rpc("load_shared_weights", args=(self._weights.path, self._weights.places))
        if not self._vllm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM could not reset its prefix cache after new weights")

    def _check_agreement(self) -> None:
        """Platforms differ in how they reload weights and sample, and one that did either wrongly would not say so."""
        prompt, tokens, logprobs = [0], list[int](), list[float]()
        self._submit(prompt, min(_CHECKED_TOKENS, self._context - 1), Sampling(), ())
        while self._vllm.has_unfinished_requests():
            for token, logprob in (pair for output in self._vllm.step() for pair in self._read(output)):
                tokens.append(token)
                logprobs.append(logprob)
        gap = float((self._weights.logprobs(prompt + tokens) - torch.tensor(logprobs)).abs().mean())
        if gap > _TOLERANCES[self._weights.dtype]:
            raise RunError(
                f"vLLM's log-probabilities differ from those of transformers by {gap:.2g} a token: this build does not "
                "reload this model's weights correctly, or it ignores logits processors. Use rollout.engine=builtin"
            )


def _start(arguments: dict[str, Any], private: Path) -> Any:
    set_environment(private)
    from vllm import EngineArgs, LLMEngine
    from vllm.v1.executor import multiproc_executor

    # Ranks on a CPU name their shared memory after this file, so it must have the folder's mark.
    multiproc_executor.get_file_store_init_method = lambda: f"file://{private / private.name}"
    known = [field.name for field in dataclasses.fields(EngineArgs)]
    if unknown := sorted(arguments.keys() - known):
        hint = "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(unknown[0], known, 1))
        raise InputError(f"rollout.vllm.{unknown[0]} is not an argument of this vLLM's engine{hint}")
    # Not through TMPDIR, which would also move the compiled kernels that vLLM's other processes keep between runs.
    usual, tempfile.tempdir = tempfile.tempdir, str(private)
    try:
        return LLMEngine.from_engine_args(EngineArgs(**arguments))
    finally:
        tempfile.tempdir = usual
