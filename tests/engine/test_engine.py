import pytest
import torch

from tailrace import InputError
from tailrace.comm.deltas import Patch
from tailrace.engine.builtin.engine import Engine
from tailrace.engine.interface import Request
from tailrace.engine.sampler import Sampling
from tests import tiny
from tests.engine import engines
from tests.engine.engines import weights_of

pytestmark = pytest.mark.usefixtures("kernels")


def start(folder, stop=(), sampling=None, dtype=torch.float32, **limits):
    return Engine(tiny.ours(folder, dtype), stop, sampling or Sampling(), **{"kv_tokens": 1000} | limits)


def drain(engine, *requests):
    finished = engines.drain(engine, *requests)
    assert all(pool.free == pool.capacity for pool in engine.scheduler.pools.values())
    return finished


def assert_matches_transformers(folder, requests, finished, temperature=1.0, tolerance=1e-5):
    reference = tiny.reference(folder)
    for request in requests:
        assert len(finished[request.id]) == request.group_size
        for response in finished[request.id]:
            expected = tiny.reference_logprobs(reference, request.prompt, response.tokens, temperature)
            torch.testing.assert_close(torch.tensor(response.logprobs), expected, atol=tolerance, rtol=0)


def mixed_requests():
    return [Request(n, tiny.tokens(length, n), 1 + n % 3, 12, str(n)) for n, length in enumerate([1, 9, 3, 20, 5])]


def counted(engine):
    """The number of tokens in each forward pass from now on."""
    sizes = []
    engine._model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    return sizes


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_matches_transformers(tiny_model, family):
    engine = start(tiny_model(family), stop=range(8), sampling=Sampling(0.8), prefill_tokens=7, max_running=5)
    finished = drain(engine, *mixed_requests())
    assert {response.stopped for responses in finished.values() for response in responses} == {True, False}
    assert_matches_transformers(tiny_model(family), mixed_requests(), finished, temperature=0.8)


@pytest.mark.parametrize("length", [3, 4, 5, 13])
@pytest.mark.parametrize("chunk", [1, 3, 100])
def test_one_windowed_and_one_global_layer(tiny_model, length, chunk):
    folder, request = tiny_model("gemma3_text"), Request(0, tiny.tokens(length), 2, length)
    assert_matches_transformers(folder, [request], drain(start(folder, prefill_tokens=chunk), request))


def test_greedy_equals_generate(tiny_model):
    prompt = tiny.tokens(6)
    (response,) = drain(start(tiny_model(), {tiny.EOS}, Sampling(0)), Request(0, prompt, 1, 15))[0]
    expected = tiny.reference(tiny_model()).generate(torch.tensor([prompt]), max_new_tokens=15, do_sample=False)
    assert response.tokens == expected[0, 6:].tolist()


def test_many_long_responses_are_decoded_in_several_batches(tiny_model, monkeypatch):
    monkeypatch.setattr("tailrace.engine.builtin.gathered.GATHER_TOKENS", 10)
    assert_matches_transformers(tiny_model(), mixed_requests(), drain(start(tiny_model()), *mixed_requests()))


def test_a_prompt_is_prefilled_once_for_its_group_and_in_chunks(tiny_model):
    engine = start(tiny_model(), prefill_tokens=8)
    sizes = counted(engine)
    drain(engine, Request(0, tiny.tokens(20), 5, 3))
    assert sizes == [8, 8, 4, 5, 5]


def test_a_group_joins_while_another_decodes(tiny_model):
    engine = start(tiny_model())
    sizes = counted(engine)
    engine.add(Request(0, tiny.tokens(4), 2, 5))
    engine.step()
    drain(engine, Request(1, tiny.tokens(7), 3, 2))
    assert sizes == [4, 2 + 7, 2 + 3, 2, 2]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_small_pool_evicts_and_gives_the_same_responses(tiny_model, family):
    requests = [Request(n, tiny.tokens(6, n), 3, 70, str(n)) for n in range(3)]
    roomy, tight = start(tiny_model(family)), start(tiny_model(family), kv_tokens=130, prefill_tokens=16)
    roomy_sizes, tight_sizes = counted(roomy), counted(tight)
    expected, found = drain(roomy, *requests), drain(tight, *requests)
    assert sum(tight_sizes) > sum(roomy_sizes)
    assert [[a.tokens for a in found[n]] for n in range(3)] == [[a.tokens for a in expected[n]] for n in range(3)]
    assert_matches_transformers(tiny_model(family), requests, found)


def test_windowed_memory_follows_the_window(tiny_model):
    folder, request = tiny_model("mistral", sliding_window=8), Request(0, tiny.tokens(100), 3, 60)
    assert_matches_transformers(folder, [request], drain(start(folder, kv_tokens=32), request))
    mixed = start(tiny_model("gemma3_text"), kv_tokens=100_000, max_running=4, prefill_tokens=16)
    assert [len(layer) for layer in mixed._cache] == [112, 100_000]


def test_a_request_that_can_never_fit_is_refused_at_once(tiny_model):
    engine = start(tiny_model(), kv_tokens=32)
    with pytest.raises(InputError, match=r"needs 33 tokens .* holds 32: raise rollout\.kv_tokens"):
        engine.add(Request(0, tiny.tokens(30), 2, 4))
    assert [len(response.tokens) for response in drain(engine, Request(1, tiny.tokens(30), 2, 3))[1]] == [3, 3]


def test_any_eos_id_ends_the_response_and_is_kept(tiny_model):
    engine, script = start(tiny_model(), stop={2, 7}), iter([5, 7, 9])
    engine._model.lm_head.register_forward_hook(lambda *_: 100 * torch.eye(64)[[next(script)]])
    (response,) = drain(engine, Request(0, [1, 2, 3], 1, 10))[0]
    assert (response.tokens, response.stopped, len(response.logprobs)) == ([5, 7], True, 2)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_after_new_weights_a_prompt_is_as_in_a_fresh_engine(tiny_model, family):
    engine, prompt = start(tiny_model(family), prefill_tokens=10), tiny.tokens(10)
    half_prefilled, again = Request(1, tiny.tokens(15, 1), 2, 5), Request(2, prompt, 2, 5)
    engine.add(Request(0, prompt, 2, 30))
    engine.add(half_prefilled)
    engine.step()
    engine.step()
    engine.load(1, weights_of(tiny_model(family, 1)))
    assert_matches_transformers(tiny_model(family, 1), [half_prefilled, again], drain(engine, again))


def test_the_seed_of_the_request_decides_the_responses(tiny_model):
    def tokens(seed, *others):
        return [a.tokens for a in drain(start(tiny_model()), *others, Request(9, [1, 5], 4, 8, seed))[9]]

    assert tokens("0/0/1") == tokens("0/0/1", *mixed_requests())
    assert len({tuple(response) for response in tokens("0/0/1") + tokens("0/0/2")}) == 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prepared_patches_change_nothing_until_the_swap_and_then_everything(tiny_model, dtype):
    def logprobs(engine):
        engine.add(Request(0, [1, 4, 9], 2, 5))
        while not (finished := engine.step()):
            pass
        return [response.logprobs for response in finished[0][1]]

    patched, whole = (Engine(tiny.ours(tiny_model(), dtype), (), Sampling(), kv_tokens=99) for _ in range(2))
    weights = {name: weight.detach().to(dtype) for name, weight in weights_of(tiny_model()).items()}
    patches = {name: Patch(torch.tensor([1, 30]), torch.tensor([2, -3], dtype=dtype)) for name in weights}
    for name, patch in patches.items():
        patch(weights[name])
    before, swap = logprobs(patched), patched.prepare(1, patches)
    assert (logprobs(patched), patched.version) == (before, 0)
    swap()
    whole.load(1, weights)
    assert before != logprobs(patched) == logprobs(whole)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("kv_tokens", [1000, 45])
def test_responses_that_wait_for_replies_hold_up_nobody_and_match_transformers(tiny_model, family, kv_tokens):
    """Replies come only when the engine has nothing left to do, so in the small pool the waiting must make room."""

    def turns(response):
        return sum(token >= 48 and own for token, own in zip(response.tokens, response.loss_mask, strict=True))

    engine, finished = start(tiny_model(family), stop=range(48, 64), kv_tokens=kv_tokens, max_running=2), {}
    for n in range(3):
        engine.add(Request(n, tiny.tokens(5 + n, n), 3, 30, str(n), multi_turn=True, openings=[[], [9, 9], [8]]))
    while engine.groups:
        while engine.busy:
            finished |= {request.id: (request, responses) for request, responses in engine.step()}
        assert len(engine.turns) == sum(len(group.unfinished) for group in engine._groups.values())
        while engine.turns:
            engine.load(engine.version + 1, weights_of(tiny_model(family)))
            request, index, response = engine.turns.pop()
            engine.reply(request.id, index, tiny.tokens(6, index) if turns(response) < 2 + index else None)
    assert all(pool.free == pool.capacity for pool in engine.scheduler.pools.values())
    reference, stopped = tiny.reference(tiny_model(family)), set()
    for request, responses in finished.values():
        for index, response in enumerate(responses):
            expected = tiny.reference_logprobs(reference, request.prompt, response.tokens)[response.loss_mask]
            torch.testing.assert_close(torch.tensor(response.logprobs), expected, atol=1e-5, rtol=0)
            assert len(response.tokens) <= 30 and response.loss_mask[-1] and response.loss_mask[0] == (index == 0)
            assert not response.stopped or turns(response) == 2 + index
            assert len(set(response.versions)) >= turns(response)
            stopped.add(response.stopped)
    assert len(finished) == 3 and stopped == {True, False}
