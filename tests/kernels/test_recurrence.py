"""Convolutions and recurrences over trees, against a loop over the tokens in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from tailrace.kernels import build
from tailrace.kernels.cpu_recurrence import gated_norm
from tailrace.kernels.recurrence import Chains, convolve, recur

# Each run's length and parent: runs shorter than a convolution, and runs that end on and beside a chunk's edge.
FOREST = [(70, -1), (1, 0), (1, 1), (2, 2), (33, 2), (64, 1), (5, 0), (1, -1), (16, 7), (1, 7), (3, -1)]
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
compiled_forms = pytest.mark.parametrize("form", ["compiled", "four-lanes"], indirect=True)


@pytest.fixture(autouse=True, params=["torch", "compiled", "four-lanes"])
def form(request, monkeypatch):
    """Plain torch, the kernels as built for this machine, and the kernels with vectors as narrow as Arm's."""
    torch.manual_seed(0)
    if request.param != "compiled":
        library = None if request.param == "torch" else build.load("")
        monkeypatch.setattr(build, "library", lambda: library)


def forest():
    table, start = [], 0
    for index, (length, parent) in enumerate(FOREST):
        table.append([start, start + length, parent, index])
        start += length
    return Chains(torch.tensor(table))


def engine_pass(rng, written, slots):
    """Runs in no order of rows, which may continue in place, fork, or overwrite a state that another has just read."""
    lengths = [rng.choice([1, 1, 1, 2, 3, 19, 67]) for _ in range(rng.randint(1, 6))]
    table = [[sum(lengths[:index]), sum(lengths[: index + 1])] for index in range(len(lengths))]
    rng.shuffle(table)
    for line in table:
        source = rng.choice([-1, *sorted(written)])
        line += [source, source if source >= 0 and rng.random() < 0.5 else rng.randrange(1, slots)]
        written.add(line[3])
    return Chains(torch.tensor(table))


def token_by_token(step, zeros, chains, states):
    outs = {}
    for start, stop, source, target in chains.table.tolist():
        state = zeros if source < 0 else states[source]
        for row in range(start, stop):
            outs[row], state = step(row, state)
        states[target] = state
    return torch.stack([outs[row] for row in sorted(outs)])


def plain_convolve(x, weight, bias, chains, states, silu):
    def step(row, state):
        window = torch.cat([state, x[row, None]])
        out = (window * weight.T).sum(0) + (0 if bias is None else bias)
        return F.silu(out) if silu else out, window[1:]

    return token_by_token(step, x.new_zeros(weight.shape[1] - 1, x.shape[1]), chains, states)


def plain_recur(query, key, value, log_decay, beta, chains, states):
    if beta is not None:
        query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
        query = query / query.shape[-1] ** 0.5
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1).unbind() for x in (query, key))

    def step(row, state):
        state = state * log_decay[row].exp()[:, None, None]
        written = value[row]
        if beta is not None:
            written = beta[row, :, None] * (written - (key[row][:, :, None] * state).sum(1))
        state = state + key[row][:, :, None] * written[:, None]
        return (query[row][:, :, None] * state).sum(1), state

    return token_by_token(step, value.new_zeros(*key[0].shape, value.shape[2]), chains, states)


def convolution_inputs(rows, channels, width, biased, dtype):
    x = torch.randn(rows, channels + 3).to(dtype)[:, 3:]
    return [x, torch.randn(channels, width).to(dtype), torch.randn(channels).to(dtype) if biased else None]


def recurrence_inputs(rows, key_heads, heads, key_size, value_size, delta, dtype):
    sizes = [key_heads * key_size] * 2 + [heads * value_size]
    query, key, value = torch.randn(rows, sum(sizes)).to(dtype).split(sizes, 1)
    # Most tokens forget little, so that a parent's state matters. A few forget all.
    log_decay = -torch.rand(rows, heads) * torch.where(torch.rand(rows, heads) < 0.02, 3000, 0.1)
    beta = (2 * torch.rand(rows, heads)).to(dtype) if delta else None
    query, key = (x.unflatten(1, (key_heads, -1)) for x in (query, key))
    return [query, key, value.unflatten(1, (heads, -1)), log_decay, beta]


def doubled(inputs):
    return [None if x is None else x.detach().double() for x in inputs]


def assert_near(actual, expected, dtype):
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=TOLERANCES[dtype] * scale)


def with_gradients(function, inputs):
    leaves = [x.requires_grad_() for x in inputs if x is not None]
    out = function(*inputs)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(out.dtype)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


@both_dtypes
@pytest.mark.parametrize(
    "channels, width, biased, silu", [(300, 4, False, True), (7, 3, True, False), (9, 1, True, True)]
)
def test_a_convolution_and_its_gradients_follow_each_path(channels, width, biased, silu, dtype):
    chains = forest()
    inputs = convolution_inputs(chains.rows, channels, width, biased, dtype)
    expected = with_gradients(lambda *x: plain_convolve(*x, chains, {}, silu), doubled(inputs))
    actual = with_gradients(lambda *x: convolve(*x, chains, silu=silu), inputs)
    assert actual[0].dtype == dtype
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs, dtype)


@both_dtypes
@pytest.mark.parametrize("delta", [True, False], ids=["delta", "mamba"])
@pytest.mark.parametrize("sizes", [(2, 4, 5, 19), (1, 1, 32, 48)], ids=str)
def test_a_recurrence_and_its_gradients_follow_each_path(sizes, delta, dtype):
    chains = forest()
    inputs = recurrence_inputs(chains.rows, *sizes, delta, dtype)
    expected = with_gradients(lambda *x: plain_recur(*x, chains, {}), doubled(inputs))
    actual = with_gradients(lambda *x: recur(*x, chains), inputs)
    assert actual[0].dtype == dtype
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs, dtype)


def assert_same_store(store, expected, dtype):
    for slot, state in enumerate(store):
        if slot in expected:
            assert_near(state, expected[slot], dtype)
        else:
            assert state.isnan().all()


@both_dtypes
@pytest.mark.parametrize("width", [2, 4])
def test_a_convolution_carries_its_states_from_pass_to_pass(width, dtype):
    rng, written = random.Random(width), set()
    store, expected = torch.full((7, width - 1, 21), torch.nan, dtype=dtype), {}
    for _ in range(12):
        chains = engine_pass(rng, written, len(store))
        inputs = convolution_inputs(chains.rows, 21, width, True, dtype)
        out = convolve(*inputs, chains, store, silu=True)
        assert_near(out, plain_convolve(*doubled(inputs), chains, expected, True), dtype)
        assert_same_store(store, expected, dtype)


@both_dtypes
@pytest.mark.parametrize("delta", [True, False], ids=["delta", "mamba"])
@pytest.mark.parametrize("sizes", [(2, 4, 5, 19), (1, 2, 16, 144)], ids=str)
def test_a_recurrence_carries_its_states_from_pass_to_pass(sizes, delta, dtype):
    rng, written = random.Random(sizes[3]), set()
    store, expected = torch.full((7, *sizes[1:]), torch.nan), {}
    for _ in range(12):
        chains = engine_pass(rng, written, len(store))
        inputs = recurrence_inputs(chains.rows, *sizes, delta, dtype)
        assert_near(recur(*inputs, chains, store), plain_recur(*doubled(inputs), chains, expected), dtype)
        assert_same_store(store, expected, torch.float32)


def norm_inputs(size, dtype):
    return [torch.randn(shape).to(dtype) for shape in [(230, 3, size), (230, 3, size), size]]


@compiled_forms
@both_dtypes
@pytest.mark.parametrize("size", [5, 64])
def test_the_gated_norm_and_its_gradients(size, dtype):
    inputs = norm_inputs(size, dtype)
    expected = with_gradients(lambda x, z, weight: F.rms_norm(x, [size], weight, 0.01) * F.silu(z), doubled(inputs))
    for ours, theirs in zip(with_gradients(lambda *x: gated_norm(*x, 0.01), inputs), expected, strict=True):
        assert_near(ours, theirs, dtype)


@compiled_forms
def test_the_number_of_threads_changes_no_bit():
    chains = forest()
    cases = [
        (lambda *x: recur(*x, chains), recurrence_inputs(chains.rows, 1, 1, 8, 24, True, torch.float32)),
        (lambda *x: convolve(*x, chains, silu=True), convolution_inputs(chains.rows, 100, 4, True, torch.float32)),
        (lambda *x: gated_norm(*x, 0.01), norm_inputs(64, torch.float32)),
    ]
    alone = [with_gradients(*case) for case in cases]
    torch.set_num_threads(3)
    try:
        torch.testing.assert_close([with_gradients(*case) for case in cases], alone, rtol=0, atol=0)
    finally:
        torch.set_num_threads(1)
