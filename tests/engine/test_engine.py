import pytest
import torch

from tailrace import InputError
from tailrace.comm.deltas import Patch
from tailrace.engine.builtin.engine import Engine
from tailrace.engine.interface import Request, complete
from tailrace.engine.sampler import Sampling
from tests import tiny
from tests.engine.engines import assert_matches, converse, drain, group, mixed_requests, weights_of

pytestmark = pytest.mark.usefixtures("kernels")


def start(folder, dtype=torch.float32, **limits):
    return Engine(tiny.ours(folder, dtype), **{"kv_tokens": 1000} | limits)


def is_empty(engine):
    return all(pool.free == pool.capacity for pool in engine.scheduler.tree.pools.values())


def check(engine, folder, requests):
    completions = complete(engine, requests)
    assert is_empty(engine)
    assert_matches(tiny.reference(folder), requests, completions)
    return completions


def counted(engine):
    """The number of tokens in each forward pass from now on."""
    sizes = []
    engine.model.network.model.embed_tokens.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    return sizes


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_matches_transformers(tiny_model, family):
    engine = start(tiny_model(family), prefill_tokens=7, max_running=5)
    completions = check(engine, tiny_model(family), mixed_requests(sampling=Sampling(0.8), stop_tokens=range(8)))
    assert {completion.stopped for completion in completions} == {True, False}


@pytest.mark.parametrize("length", [3, 4, 5, 13])
@pytest.mark.parametrize("chunk", [1, 3, 100])
def test_one_windowed_and_one_global_layer(tiny_model, length, chunk):
    folder = tiny_model("gemma3_text")
    check(start(folder, prefill_tokens=chunk), folder, group(tiny.tokens(length), 2, length))


def test_greedy_equals_generate(tiny_model):
    prompt = tiny.tokens(6)
    (response,) = complete(start(tiny_model()), [Request(prompt, 15, Sampling(0), stop_tokens={tiny.EOS})])
    expected = tiny.reference(tiny_model()).generate(torch.tensor([prompt]), max_new_tokens=15, do_sample=False)
    assert response.tokens == expected[0, 6:].tolist()


def test_many_long_responses_are_decoded_in_several_batches(tiny_model, monkeypatch):
    monkeypatch.setattr("tailrace.engine.builtin.gathered.GATHER_TOKENS", 10)
    check(start(tiny_model()), tiny_model(), mixed_requests())


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_sequences_at_different_depths_of_the_tree_decode_together(tiny_model, family):
    long = tiny.tokens(150)
    prompts = [long, [*long[:70], 1], [1], long[:140], [*long[:3], 1], [*long[:70], 1, 1]]
    requests = [each for n, prompt in enumerate(prompts) for each in group(prompt, 1 + n % 2, 6, n)]
    check(start(tiny_model(family)), tiny_model(family), requests)


def test_a_prompt_is_prefilled_once_for_its_group_and_in_chunks(tiny_model):
    engine = start(tiny_model(), prefill_tokens=8)
    sizes = counted(engine)
    complete(engine, group(tiny.tokens(20), 5, 3))
    assert sizes == [8, 8, 4, 5, 5]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_groups_share_a_system_prompt_whether_they_come_together_or_later(tiny_model, family):
    engine, system = start(tiny_model(family)), tiny.tokens(30)
    requests, sizes = [each for n in range(3) for each in group([*system, n, 9], 2, 3, n)], counted(engine)
    for request in requests[:4]:
        engine.add(request)
    engine.step()
    for request in requests[4:]:
        engine.add(request)
    assert_matches(tiny.reference(tiny_model(family)), requests, drain(engine).values())
    assert sizes == [30 + 2 + 2, 4 + 2, 4 + 2, 2]


def test_a_prompt_that_is_already_computed_costs_its_last_token_once(tiny_model):
    engine, requests = start(tiny_model()), group(tiny.tokens(20), 4, 3)
    sizes = counted(engine)
    engine.add(requests[0])
    engine.step()
    for request in requests[1:]:
        engine.add(request)
    assert_matches(tiny.reference(tiny_model()), requests, drain(engine).values())
    assert sizes == [20, 1 + 1, 1 + 3, 3]


def test_a_group_joins_while_another_decodes(tiny_model):
    engine = start(tiny_model())
    sizes = counted(engine)
    for request in group(tiny.tokens(4), 2, 5):
        engine.add(request)
    engine.step()
    complete(engine, group(tiny.tokens(7, 1), 3, 2))
    assert sizes == [4, 2 + 7, 2 + 3, 2, 2]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_small_pool_evicts_and_gives_the_same_responses(tiny_model, family):
    requests = [each for n in range(3) for each in group([1, 1, *tiny.tokens(4, n)], 3, 70, n)]
    roomy, tight = start(tiny_model(family)), start(tiny_model(family), kv_tokens=130, prefill_tokens=16)
    roomy_sizes, tight_sizes = counted(roomy), counted(tight)
    expected, found = complete(roomy, requests), check(tight, tiny_model(family), requests)
    assert sum(tight_sizes) > sum(roomy_sizes)
    assert [each.tokens for each in found] == [each.tokens for each in expected]


def test_windowed_memory_follows_the_window(tiny_model):
    folder = tiny_model("mistral", sliding_window=8)
    check(start(folder, kv_tokens=32), folder, group(tiny.tokens(100), 3, 60))
    check(start(folder, kv_tokens=8), folder, mixed_requests())
    mixed = start(tiny_model("gemma3_text"), kv_tokens=100_000, max_running=4, prefill_tokens=16)
    assert [len(store) for store, _ in mixed._storage.keys] == [112, 100_000]


def test_a_request_that_can_never_fit_is_refused_at_once(tiny_model):
    engine = start(tiny_model(), kv_tokens=32)
    with pytest.raises(InputError, match=r"needs 33 tokens .* holds 32: raise rollout\.kv_tokens"):
        engine.add(Request(tiny.tokens(30), 4))
    assert [len(each.tokens) for each in check(engine, tiny_model(), group(tiny.tokens(30), 2, 3))] == [3, 3]


def test_any_eos_id_ends_the_response_and_is_kept(tiny_model):
    engine, script = start(tiny_model()), iter([5, 7, 9])
    engine.model.head.register_forward_hook(lambda *_: 100 * torch.eye(64)[[next(script)]])
    (response,) = complete(engine, [Request([1, 2, 3], 10, stop_tokens={2, 7})])
    assert (response.tokens, response.stopped, len(response.logprobs)) == ([5, 7], True, 2)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_after_new_weights_a_prompt_is_as_in_a_fresh_engine(tiny_model, family):
    engine, prompt = start(tiny_model(family), prefill_tokens=10), tiny.tokens(10)
    half_prefilled, again = group(prompt[:2] + tiny.tokens(15, 1), 2, 5), group(prompt, 2, 5)
    for request in group(prompt, 2, 30) + half_prefilled:
        engine.add(request)
    engine.step()
    engine.step()
    engine.load(1, weights_of(tiny_model(family, 1)))
    for request in again:
        engine.add(request)
    finished = drain(engine)
    assert_matches(tiny.reference(tiny_model(family, 1)), half_prefilled + again, [finished[id] for id in range(2, 6)])


def test_only_a_later_turn_goes_on_over_older_keys(tiny_model):
    engine = start(tiny_model())
    first = engine.add(Request(prompt := tiny.tokens(20), 3))
    request = Request([*prompt, *drain(engine)[first].tokens, 8, 9], 1)
    engine.load(1, weights_of(tiny_model("llama", 1)))
    sizes = counted(engine)
    complete(engine, [Request(request.tokens, 1, follows=first)])
    assert_matches(tiny.reference(tiny_model("llama", 1)), [request], complete(engine, [request]))
    assert sizes == [1 + 2, 25]


def test_the_seed_decides_the_responses_and_earlier_work_leaves_not_even_rounding(tiny_model):
    def run(seed, *others):
        completions = complete(engine, [*group([1, 5], 4, 8, seed), *others])[:4]
        return [tuple(each.tokens) for each in completions], [each.logprobs for each in completions]

    engine = start(tiny_model())
    first = run("0/0/1")
    assert first[0] == run("0/0/1", *mixed_requests())[0]
    assert len({*first[0], *run("0/0/2")[0]}) == 8
    assert run("0/0/1") == first


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prepared_patches_change_nothing_until_the_swap_and_then_everything(tiny_model, dtype):
    def logprobs(engine):
        return [response.logprobs for response in complete(engine, group([1, 4, 9], 2, 5))]

    patched, whole = (start(tiny_model(), dtype) for _ in range(2))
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
@pytest.mark.parametrize("kv_tokens", [1000, 48])
def test_held_sequences_hold_up_nobody_and_their_later_turns_match_transformers(tiny_model, family, kv_tokens):
    """Replies come only when the engine has nothing left to do, so in the small pool the held must make room."""
    engine, reference = (
        start(tiny_model(family), kv_tokens=kv_tokens, max_running=2),
        tiny.reference(tiny_model(family)),
    )
    requests = [each for n in range(3) for each in group(tiny.tokens(5 + n), 3, 10, n, stop_tokens=range(48, 64))]
    for turns in converse(engine, requests, lambda: engine.load(engine.version + 1, {})):
        assert len(turns) == 3
        assert_matches(reference, *zip(*turns, strict=True))
    assert is_empty(engine)
