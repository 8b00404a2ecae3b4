import os
from unittest.mock import patch

import pytest
import torch

from tests.engine import engines


@pytest.fixture
def model(tiny_model):
    """model(family, seed) -> the folder of one that both engines can run."""
    return lambda family="llama", seed=0: tiny_model(family, seed, **engines.shape(family))


@pytest.fixture(params=["builtin", pytest.param("vllm", marks=engines.needs_vllm)])
def kind(request):
    return request.param


@pytest.fixture
def start(kind):
    """start(folder, *settings, ...) -> an engine of each kind in turn. Only the latest may be used."""
    started = []

    def close():
        if kind == "vllm" and started:
            started.pop().close()

    def start(folder, *words, dtype=torch.float32):
        close()
        limits = ["data.max_prompt_tokens=300", "rollout.max_response_tokens=100", "rollout.kv_tokens=4000"]
        starter = engines.start_vllm if kind == "vllm" else engines.start_builtin
        started.append(starter(folder, dtype, [*limits, *words]))
        return started[-1]

    with patch.dict(os.environ):  # vLLM sets variables that are meant for its own processes
        yield start
        close()
