"""Both engines, started the same way on models that vLLM's CPU kernels accept."""

import importlib.util
import os

import pytest
import torch

from tailrace.config import load_settings
from tailrace.engine.builtin.engine import Engine
from tailrace.engine.memory import vllm_kv_bytes
from tailrace.engine.vllm.engine import VllmEngine
from tailrace.model.lora import add_adapters
from tailrace.model.network import meta_model
from tests import tiny
from tests.sealed import MARK

needs_vllm = pytest.mark.skipif(
    not (importlib.util.find_spec("vllm") and os.environ.get(MARK)), reason="this runs under make test-vllm"
)
VLLM = ["rollout.engine=vllm", "rollout.vllm.enforce_eager=true"]
SHAPES = {
    "qwen2": {"hidden_size": 128, "initializer_range": 0.07, "use_sliding_window": False, "layer_types": None},
    "qwen3_moe": {"moe_intermediate_size": 64},
}
REPACKING = "rollout.vllm.worker_cls=tests.engine.repacking.Worker"


def shape(family):
    return {"head_dim": 32} | SHAPES.get(family, {})


def start_builtin(folder, stop, sampling, dtype, words):
    settings, model = load_settings(*words), tiny.ours(folder, dtype)
    if settings.lora.rank:
        add_adapters(model, settings.lora)
    limits = {"max_running": settings.rollout.max_running, "prefill_tokens": settings.rollout.prefill_tokens}
    return Engine(model, stop, sampling, kv_tokens=settings.rollout.kv_tokens, **limits)


def start_vllm(folder, stop, sampling, dtype, words):
    settings = load_settings(*VLLM, *words)
    kv_bytes = vllm_kv_bytes(meta_model(folder).to(dtype), settings, 0, on_cpu=True)
    return VllmEngine(folder, stop, sampling, settings, dtype=dtype, kv_bytes=kv_bytes)


def drain(engine, *requests):
    for request in requests:
        engine.add(request)
    finished = {}
    while engine.groups:
        finished |= {request.id: responses for request, responses in engine.step()}
    return finished


def weights_of(folder):
    return {name: parameter.detach() for name, parameter in tiny.reference(folder).named_parameters()}


def assert_matches(reference, requests, finished, temperature=1.0, tolerance=1e-5):
    for request in requests:
        assert len(finished[request.id]) == request.group_size
        for response in finished[request.id]:
            expected = tiny.reference_logprobs(reference, request.prompt, response.tokens, temperature)[
                response.loss_mask
            ]
            torch.testing.assert_close(torch.tensor(response.logprobs), expected, atol=tolerance, rtol=0)
