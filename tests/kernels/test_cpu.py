"""Each kernel against torch in float64, as built for this machine, for AVX2 alone, and with four lanes as on Arm."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

from tailrace.kernels import build, cpu
from tailrace.kernels.adamw import AdamW, adamw_
from tailrace.kernels.scores import Scores
from tests import tiny
from tests.kernels import plain


@functools.cache
def built(instructions):
    return build.load(instructions)


@pytest.fixture(autouse=True, params=["own", "-mavx2 -mfma", ""], ids=["own", "avx2", "plain"])
def instructions(request, monkeypatch):
    if "avx2" in request.param and not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("this CPU has no AVX2")
    library = built(build.instructions() if request.param == "own" else request.param)
    monkeypatch.setattr(build, "library", lambda: library)
    torch.manual_seed(0)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    return request.param


def assert_close(found, expected, roundings=1):
    """Within float32's error in a long sum, and so many roundings to the result's own precision."""
    slack = 3e-6 + (roundings - 1) * torch.finfo(found.dtype).eps / 2
    limits = {"atol": slack * max(1, expected.abs().max().item()), "rtol": torch.finfo(found.dtype).eps / 2}
    torch.testing.assert_close(found.double(), expected, **limits)


def fenced(rows, columns, dtype, transposed):
    """A matrix with NaN all around it, and that whole."""
    whole = torch.full((columns + 2, rows + 3) if transposed else (rows + 2, columns + 3), torch.nan, dtype=dtype)
    inner = whole[1:-1, 1:-2].normal_()
    return inner.T if transposed else inner, whole


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 64, 33), (7, 3, 1), (35, 101, 50), (200, 64, 270), (130, 2001, 140), (520, 6, 515)]
)
def test_products_in_every_order_touch_nothing_else(dtype, shape):
    rows, depth, columns = shape
    for *turned, add, wide in itertools.product([False, True], repeat=5):
        left, right = fenced(rows, depth, dtype, turned[0])[0], fenced(depth, columns, dtype, turned[1])[0]
        out, whole = fenced(rows, columns, torch.float32 if wide else dtype, turned[2])
        expected = left.double() @ right.double() + add * out.double()
        assert_close(cpu.matmul(left, right, out, add=add), expected)
        assert whole.isnan().sum() == whole.numel() - out.numel()


def test_a_row_is_the_same_whatever_the_batch_and_the_threads(dtype):
    x, weights = torch.randn(520, 300, dtype=dtype), [torch.randn(n, 300, dtype=dtype) for n in (130, 7)]
    alone = torch.cat([cpu.linear(row[None], weights) for row in x])
    assert_close(alone, x.double() @ torch.cat(weights).double().T)
    torch.set_num_threads(3)
    try:
        assert build.library().omp_get_max_threads() == 3
        assert torch.equal(cpu.linear(x, weights), alone)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("size", [0, 5, 40001])
def test_adamw(dtype, size):
    weights, means, squares = torch.randn(size), torch.zeros(size), torch.zeros(size)
    rounded, exact = weights.to(dtype), weights.double().requires_grad_()
    reference = torch.optim.AdamW([exact], 0.1, (0.8, 0.9), 1e-3, 0.2)
    for step in (1, 2):
        grad = torch.randn(size)
        exact.grad = 0.5 * grad.double()
        reference.step()
        norm = adamw_(weights, grad, means, squares, rounded, AdamW(0.1, 0.8, 0.9, 1e-3, 0.2, step, 0.5))
        torch.testing.assert_close(weights, exact.detach().float())
        assert torch.equal(rounded, weights.to(dtype)) and not grad.any()
        assert norm == pytest.approx(exact.norm().item(), rel=1e-5)


def test_adamw_gives_the_bits_of_a_machine_with_no_compiler(dtype, monkeypatch):
    """Replicas on unlike machines would otherwise drift apart, and the run would end at its first checkpoint."""
    start, gradients = torch.randn(40001), torch.randn(3, 40001) * 10 ** torch.linspace(-25, 3, 40001)

    def updated():
        weights, means, squares = start.clone(), torch.zeros_like(start), torch.zeros_like(start)
        rounded = weights.to(dtype)
        for step, grad in enumerate(gradients.clone(), 1):
            adamw_(weights, grad, means, squares, rounded, AdamW(0.1, 0.9, 0.999, 1e-8, 0.2, step, 0.3))
        return [each.view(torch.uint8) for each in (weights, means, squares, rounded)]

    compiled = updated()
    monkeypatch.setattr(build, "library", lambda: None)
    assert all(map(torch.equal, compiled, updated()))


@pytest.mark.parametrize("size", [1, 24, 577])
def test_rms_norm(dtype, size):
    x, weight, grad = (
        torch.randn(2, 41, size).to(dtype),
        torch.randn(size).to(dtype),
        torch.randn(2, 41, size).to(dtype),
    )
    exact = x.double().requires_grad_(), weight.double().requires_grad_()
    expected = F.rms_norm(exact[0], [size], exact[1] + 1, 0.01)
    assert_close(cpu.rms_norm(x, weight, 0.01, 1.0), expected)
    found = cpu.rms_norm_backward(x, weight, grad, 0.01, 1.0)
    for own, other in zip(found, torch.autograd.grad(expected, exact, grad.double()), strict=True):
        assert_close(own, other)


@pytest.mark.parametrize("activation", cpu.ACTIVATIONS)
def test_gated_activations_however_large_the_gate(dtype, activation):
    both, grad = (torch.randn(5, 74) * 3).to(dtype), torch.randn(5, 37).to(dtype)
    both[0, :4] = torch.tensor([-1e4, -90, 0, 90])
    gate, up = (exact := both.double().requires_grad_()).chunk(2, 1)
    expected = (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up
    assert_close(cpu.gated(both, activation), expected)
    assert_close(cpu.gated_backward(both, grad, activation), torch.autograd.grad(expected, exact, grad.double())[0])


def test_rotation_is_a_complex_product_and_leaves_the_values_alone(dtype):
    x, angles = torch.randn(1, 9, 3 * 40).to(dtype), torch.randn(1, 9, 20).repeat(1, 1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    points = torch.complex(*x[0, :, :80].double().view(9, 2, 2, 20).unbind(2))
    turned = points * torch.complex(cos.double(), sin.double())[0, :, None, :20]
    expected = torch.cat([torch.stack([turned.real, turned.imag], 2).flatten(1), x[0, :, 80:]], 1)
    assert_close(cpu.rotate_(x, cos, sin, 2)[0], expected)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (2, 2, 6), (5, 1, 40)])
@pytest.mark.parametrize("window", [None, 1, 70])
def test_attention_equals_one_dense_mask(dtype, heads, kv_heads, dim, window):
    table = [[0, 232, 0, 100, 0], [100, 101, 100, 101, 100], [101, 232, 101, 232, 100], [232, 237, 232, 237, 0]]
    positions = torch.tensor([*range(101), *range(100, 231), *range(5)])
    visible = torch.zeros(237, 237, dtype=torch.bool)
    for start, stop, first, last, _ in table:
        visible[start:stop, first:last] = True
    distance = positions[:, None] - positions
    visible &= (distance >= 0) & (distance < (window or 999))
    qkv = torch.randn(237, heads + 2 * kv_heads, dim).to(dtype).split([heads, kv_heads, kv_heads], 1)
    exact, grad = [x.double().requires_grad_() for x in qkv], torch.randn(237, heads, dim).to(dtype)
    by_head = [x.transpose(0, 1) for x in exact]
    expected = F.scaled_dot_product_attention(*by_head, visible, scale=0.2, enable_gqa=True).transpose(0, 1)

    spans = cpu.Spans(torch.tensor(table), torch.arange(237), positions)
    results = cpu.attend(qkv, spans, Scores(0.2, window))
    assert_close(results[0], expected)
    found = cpu.attend_backward(qkv, results, grad, spans, Scores(0.2, window))
    for own, other in zip(found, torch.autograd.grad(expected, exact, grad.double()), strict=True):
        torch.testing.assert_close(
            own.double(), other, atol=3e-5 if dtype == torch.float32 else 0.05, rtol=0.01 * (dtype != torch.float32)
        )


@pytest.mark.parametrize("scores", [Scores(0.9), Scores(0.4, 70, 3.0, torch.tensor([-1.3, 0.2, 2.5, 9.0]))])
def test_attention_has_the_same_bits_however_its_keys_are_cut_into_spans(dtype, scores):
    positions, qkv = torch.arange(200), [torch.randn(200, heads, 20).to(dtype) for heads in (4, 2, 2)]

    def cut_at(*cuts):
        table = [[start, 200, start, stop, start] for start, stop in itertools.pairwise([0, *cuts, 200])]
        return cpu.attend(qkv, cpu.Spans(torch.tensor(table), positions, positions), scores)

    for cuts in [[37], [1, 2, 67, 68, 150], range(1, 200)]:
        torch.testing.assert_close(cut_at(*cuts), cut_at(), atol=0, rtol=0)


@pytest.mark.parametrize("scale", [1e3, 1e7, 1e15, 1e25])
def test_attention_with_huge_scores_takes_the_best_key(scale):
    query, key, value = (torch.randn(size, 1, 8) for size in (1, 90, 90))
    spans = cpu.Spans(torch.tensor([[0, 1, 0, 90, 0]]), torch.arange(90), torch.tensor([89]))
    best = (key * query).sum(2).argmax()
    torch.testing.assert_close(cpu.attend((query, key, value), spans, Scores(scale))[0][0], value[best])


def test_attention_with_a_cap_sinks_and_an_image_equals_the_formula(dtype):
    positions = torch.arange(100)
    reach = torch.where((positions >= 30) & (positions < 75), 74, positions)
    visible = (positions <= reach[:, None]) & (positions > positions[:, None] - 20)
    grad, *qkv = (torch.randn(100, heads, 20).to(dtype) for heads in (4, 4, 2, 2))
    exact, scores = [x.double().requires_grad_() for x in qkv], Scores(0.4, 20, 3.0, torch.randn(4))
    expected = plain.attention(*exact, visible, scores)

    spans = cpu.Spans(torch.tensor([[0, 100, 0, 100, 0]]), positions, positions, reach)
    results = cpu.attend(qkv, spans, scores)
    assert_close(results[0], expected)
    found = cpu.attend_backward(qkv, results, grad, spans, scores)
    for own, other in zip(found, torch.autograd.grad(expected, exact, grad.double()), strict=True):
        assert_close(own, other, roundings=3)


@pytest.mark.parametrize("size", [1, 50, 3001])
def test_the_trainer_and_the_sampler_read_logits_alike(dtype, size):
    logits, uniforms = (torch.randn(300, size) * 4).to(dtype), torch.rand(300)
    logits[:, 1::7], logits[0, 2:], uniforms[:3] = -torch.inf, -500, torch.tensor([0, 0, 1 - 2**-24])
    exact = torch.distributions.Categorical(logits=logits.double() / 0.7)
    tokens, logprobs = cpu.sample(logits, uniforms, 0.7)
    assert_close(logprobs, exact.log_prob(tokens))
    reached = exact.probs.cumsum(1).gather(1, tokens[:, None])[:, 0] - (1 - uniforms)
    assert ((reached > -1e-6) & (reached < logprobs.exp() + 1e-6) & logprobs.isfinite()).all()
    assert torch.equal(cpu.sample(logits, uniforms, 0)[0], logits.argmax(1))

    again, entropy = cpu.softmax_error_(logits, tokens, 0.7)
    assert torch.equal(again, logprobs)
    assert_close(entropy, exact.entropy())
    assert_close(logits, exact.probs - F.one_hot(tokens, size))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_broken_logit_gives_a_real_token_and_no_log_probability(dtype, bad, temperature):
    logits = torch.randn(3, 600).to(dtype)
    logits[0, 300], logits[1] = bad, bad
    tokens, logprobs = cpu.sample(logits, torch.rand(3), temperature)
    assert logprobs.isnan().tolist() == [True, True, False] and 0 <= tokens.min() <= tokens.max() < 600


def test_a_target_outside_the_vocabulary_is_refused():
    assert cpu.supports(tiny.CPU)
    with pytest.raises(IndexError, match="not among the 5 tokens"):
        cpu.softmax_error_(torch.zeros(1, 5), torch.tensor([5]), 1)


def test_a_sum_over_a_vocabulary_keeps_its_small_terms_whatever_is_computed_beside_it():
    """Each small term is under half of float32's spacing at the first, as an unlikely token's gradient is."""
    left, right = torch.full((200, 50_000), 2e-8), torch.ones(50_000, 3)
    left[:, 0] = 1
    found = cpu.matmul(left, right)
    torch.testing.assert_close(found, torch.full((200, 3), 1.001), atol=3e-5, rtol=0)
    assert torch.equal(cpu.matmul(left[:1], right), found[:1])
