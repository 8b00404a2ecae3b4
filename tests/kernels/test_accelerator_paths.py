"""The code for a GPU. Where there is none, Triton interprets its kernel, and the two calls into CUDA have stand-ins."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tailrace.engine.builtin import cache, graphs
from tailrace.engine.builtin.engine import Engine
from tailrace.group import Segment
from tailrace.kernels import build, varlen
from tailrace.kernels.scores import Scores
from tailrace.model.packed import PackedLayout
from tailrace.model.tiers import load_model
from tests import tiny
from tests.engine.engines import check, group, weights_of
from tests.kernels.flash import flash


@pytest.mark.parametrize("window", [None, 1, 20, 90])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 4, 8), (9, 3, 24), (2, 1, 128)])
def test_paged_decoding_reads_each_path_within_the_window(triton_device, window, heads, kv_heads, dim):
    from tailrace.kernels.paged import decode

    torch.manual_seed(0)
    runs = [(0, 3, 0, -1), (3, 70, 3, 0), (70, 71, 70, 1), (71, 140, 70, 1), (140, 150, 5, -1)]
    paths = [[0, 1, 2], [0, 1, 3], [4]]
    query, store, slots = torch.randn(3, heads, dim), torch.randn(200, 2, kv_heads, dim), torch.randperm(200)
    store[slots[150:]] = torch.nan
    inputs = query, store, torch.tensor([2, 3, 4]), torch.tensor(runs), slots, torch.tensor([70, 138, 14])
    found = decode(*(each.to(triton_device) for each in inputs), Scores(0.3, window)).cpu()
    for own, path, result in zip(query, paths, found, strict=True):
        seen = torch.cat([slots[slice(*runs[number][:2])] for number in path])[-(window or 999) :]
        keys, values = store[seen].permute(1, 2, 0, 3)
        expected = F.scaled_dot_product_attention(own[:, None], keys, values, scale=0.3, enable_gqa=True)
        torch.testing.assert_close(result, expected[:, 0], atol=1e-5, rtol=0)


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the tensors that they first had, and runs none of their Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operation.tags, "a graph cannot wait for a value"
        self.calls.append((operation, args, kwargs or {}, result := operation(*args, **kwargs or {})))
        return result

    def replay(self):
        for operation, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def recordings(triton_device, monkeypatch):
    """Gives an engine on the host the ways of one on a GPU."""
    from tailrace.kernels import paged

    def record(_, compute):
        # As under a real capture, transformers must know not to look at the positions.
        with Tape() as tape, patch("torch.cuda.is_current_stream_capturing", return_value=True):
            compute()
        tapes.append(tape)
        return tape.replay

    def decode(*args):  # one operation, as a kernel is
        if not (tape := torch.utils._python_dispatch._get_current_dispatch_mode()):
            return kernel(*args)
        with torch.utils._python_dispatch._disable_current_modes():
            tape.calls.append((kernel, args, {}, result := kernel(*args)))
        return result

    tapes, kernel = [], paged.decode
    monkeypatch.setattr(build, "library", lambda: None)
    monkeypatch.setattr(paged, "decode", decode)
    monkeypatch.setattr(graphs, "Recorder", type("Recorder", (), {"record": record}))
    for module in (cache, graphs):
        monkeypatch.setattr(module, "runs_triton", lambda _: True)
    return tapes


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="test_accelerator.py runs the real thing")
@pytest.mark.parametrize(("family", "sizes"), [("gemma3_text", 2), ("qwen3_moe", 0)])
def test_recorded_steps_follow_the_responses_and_the_weights(recordings, tiny_model, family, sizes):
    model = load_model(tiny_model(family), torch.float32, tiny.CPU)
    engine = Engine(model, kv_tokens=300, max_running=10, prefill_tokens=6)
    for seed, shapes in enumerate([[(2, 7, 4), (7, 2, 6)], [(5, 2, 3)]]):
        requests = [each for n, (length, *rest) in enumerate(shapes) for each in group(tiny.tokens(length), *rest, n)]
        engine.load(seed, weights_of(tiny_model(family, seed)))
        check(engine, tiny.reference(tiny_model(family, seed)), requests)
    assert len(recordings) == sizes


@pytest.mark.parametrize("window", [None, 1, 4, 30])
def test_sequences_of_varying_length_give_what_the_host_does(device, monkeypatch, window):
    def results(place, dtype):
        layout, inputs = PackedLayout(forest, place), [x.to(place, dtype).requires_grad_() for x in qkv]
        out = layout.attend(*inputs, Scores(0.2, window))
        return [x.float().cpu() for x in (out, *torch.autograd.grad(out, inputs, grad.to(place, dtype)))]

    torch.manual_seed(0)
    shapes = [
        (7, None),
        (5, 0),
        (1, 0),
        (9, 0),
        (1, None),
        (1, 4),
        (2, 4),
        (40, None),
        (3, 7),
        (20, 7),
        (5, 9),
        (21, 9),
    ]
    forest = [Segment(torch.ones(length), parent) for length, parent in shapes]
    grad, *qkv = (torch.randn(107, heads, 64).bfloat16().float() for heads in (4, 4, 2, 2))
    expected = results(tiny.CPU, torch.float32)
    if device == tiny.CPU:
        monkeypatch.setattr(varlen, "supports", lambda *_: True)
        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", flash)
    dtype, tolerance = (torch.float32, 1e-4) if device == tiny.CPU else (torch.bfloat16, 0.15)
    torch.testing.assert_close(results(device, dtype), expected, atol=tolerance, rtol=0)
