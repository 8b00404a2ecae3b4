"""Sequences as vLLM's requests. Its own prefix cache finds what they share.

vLLM's scheduler runs in this process and computes only within `step`. So nothing is in flight when weights change, and
the version of each token is known, not inferred.
"""

import dataclasses
import difflib
import math
import tempfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch

from tailrace.config.settings import Settings
from tailrace.engine.interface import Completion, Progress, Request
from tailrace.engine.memory import context_tokens
from tailrace.engine.vllm.agreement import check_agreement
from tailrace.engine.vllm.options import choose_runner, engine_arguments, set_environment
from tailrace.engine.vllm.sweeper import Sweeper
from tailrace.engine.vllm.weights import CpuWeights
from tailrace.errors import Diverged, InputError
from tailrace.model.definition import read_config
from tailrace.model.export import write_description
from tailrace.model.stored import read_quantization


class VllmEngine:
    """`RolloutEngine` says what its methods do."""

    def __init__(self, folder: Path, settings: Settings, *, dtype: torch.dtype, kv_bytes: int) -> None:
        self._folder, self._context = folder, context_tokens(settings, read_config(folder))
        self._ids = count()
        self._unfinished: dict[str, Progress] = {}  # by vLLM's name for the request, which is its id as text
        self.version = self.sampled_tokens = 0
        self._weights, self._sweeper = CpuWeights(folder, dtype, settings.lora), Sweeper()
        arguments = engine_arguments(folder, settings, dtype, kv_bytes, tied=self._weights.tied)
        if read_quantization(folder):  # vLLM gets the weights dequantised, and no override can remove a key
            (described := self._sweeper.folder / "model").mkdir()
            write_description(folder, described, dtype)
            arguments["model"] = str(described)
        self._vllm = _start(arguments, self._sweeper.folder)
        self._sweeper.started()
        try:
            self._reload()
            check_agreement(self, self._weights, self._context)
        except BaseException:
            self.close()
            raise
        self.sampled_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def add(self, request: Request) -> int:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        if (needed := len(request.tokens) + request.max_tokens) > self._context:
            raise InputError(
                f"a prompt of {len(request.tokens)} tokens with a response of {request.max_tokens} needs {needed} "
                f"positions, and vLLM has {self._context}: raise data.max_prompt_tokens"
            )
        id = next(self._ids)
        params = SamplingParams(
            temperature=0,  # the logits processor leaves it one token to take
            extra_args={
                "id": id,
                "sampling": dataclasses.asdict(request.sampling),
                "seed": request.seed,
                "drawn": request.drawn,
                "prompt_tokens": len(request.tokens),
            },
            logprobs=0,
            max_tokens=request.max_tokens,
            stop_token_ids=list(request.stop_tokens),
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        self._vllm.add_request(str(id), {"type": "token", "prompt_token_ids": request.tokens}, params)
        self._unfinished[str(id)] = Progress(id, request)
        return id

    def step(self) -> list[Completion]:
        outputs = self._vllm.step() if self._unfinished else ()
        distributions = {}  # a step samples at most one token for a request
        if any(progress.request.sampling.records for progress in self._unfinished.values()):
            distributions = self._vllm.collective_rpc("take_distributions")[0]
        finished = []
        for output in outputs:
            progress = self._unfinished[output.request_id]
            for token, logprob in self._read(output):
                self.sampled_tokens += 1
                own = distributions.pop(progress.completion.id) if progress.request.sampling.records else None
                if progress.append(token, logprob, self.version, own):
                    self.abort(progress.completion.id)  # vLLM has no tokenizer, so it would go on past a stop string
                    finished.append(progress.completion)
        return finished

    def release(self, id: int) -> None:
        """There is nothing to do: vLLM keeps a finished request's blocks in its prefix cache until it needs them."""

    def abort(self, id: int) -> None:
        if self._unfinished.pop(str(id), None):
            self._vllm.abort_request([str(id)])  # which ignores a request that it has finished itself

    def prepare(self, version: int, changes: dict[str, Any]) -> Callable[[], None]:
        """Responses under way go on, once the new weights have computed their keys and values again."""
        self._weights.apply(changes)

        def swap() -> None:
            self._reload()
            self.version = version

        return swap

    def close(self) -> None:
        """A worker has no need of this: all goes with its process."""
        self._vllm.engine_core.shutdown()
        self._weights.close()
        self._sweeper.close()

    def _read(self, output: Any) -> Iterator[tuple[int, float]]:
        (new,) = output.outputs
        if output.finished and new.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM gave up a response, with the reason {new.finish_reason!r}")
        for token, entries in zip(new.token_ids, new.logprobs, strict=True):
            if not math.isfinite(logprob := entries[token].logprob):
                raise Diverged(f"the weights of version {self.version} give NaN logits")
            yield token, logprob

    def _reload(self) -> None:
        self._vllm.collective_rpc(
            "load_shared_weights", args=(str(self._folder), self._weights.path, self._weights.places)
        )
        if not self._vllm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM could not reset its prefix cache after new weights")


def _start(arguments: dict[str, Any], private: Path) -> Any:
    set_environment(private)
    choose_runner()
    from vllm import EngineArgs, LLMEngine
    from vllm.platforms import current_platform
    from vllm.v1.executor import multiproc_executor

    if current_platform.is_cpu():  # that build's own kernel gives LFM2 and GLM-4.7-Flash the wrong positions
        arguments.setdefault("compilation_config", {"custom_ops": ["-rotary_embedding"]})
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
