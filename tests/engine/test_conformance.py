"""What every engine must do. The reference is plain transformers, and the sampler applied to its logits."""

from dataclasses import replace
from itertools import islice

import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace import InputError
from tailrace.comm.deltas import Patch
from tailrace.config.settings import LoraSettings
from tailrace.data.decoder import Decoder
from tailrace.engine.interface import Request, complete
from tailrace.engine.plain import PlainEngine
from tailrace.engine.sampler import Sampling, draws, sample
from tailrace.engine.stops import StopStrings
from tailrace.errors import Diverged
from tailrace.model.files import load_tokenizer
from tailrace.model.lora import add_adapters
from tests import tiny
from tests.engine.engines import (
    REPACKING,
    assert_matches,
    assert_records_distributions,
    check,
    converse,
    drain,
    group,
    mixed_requests,
    weights_of,
)

LONG = tiny.tokens(280)  # more than two of vLLM's blocks, so that it is cached


def drawn_by_hand(reference, request, completion):
    """The token that the request's seed picks at each place where the model wrote one."""
    logits = reference(torch.tensor([request.tokens + completion.tokens])).logits[0, len(request.tokens) - 1 : -1]
    uniforms = torch.tensor(list(islice(draws(request.seed), request.drawn, request.drawn + len(logits))))
    return sample(logits.detach(), uniforms, request.sampling)[0].tolist()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_matches_transformers_before_and_after_new_weights(start, kind, model, family):
    words = [REPACKING] if (kind, family) == ("vllm", "qwen3_moe") else []
    engine = start(model(family), *words, "rollout.prefill_tokens=7", "rollout.max_running=5")
    requests = mixed_requests(sampling=Sampling(0.8), stop_tokens=range(8))
    check(engine, tiny.reference(model(family)), requests)
    engine.prepare(1, weights_of(model(family, 1)))()
    check(engine, tiny.reference(model(family, 1)), requests)


def test_each_sequence_in_a_batch_is_drawn_by_its_own_seed_and_settings(start, model):
    """Top-k and top-p do not change the log-probabilities."""
    samplings = [Sampling(0.5, 3), Sampling(1.5, None, 0.4), Sampling(0), Sampling()]
    requests = [replace(each, sampling=samplings[n % 4], max_tokens=5 + n) for n, each in enumerate(mixed_requests())]
    engine, reference = start(model(), "rollout.prefill_tokens=7"), tiny.reference(model())
    for request, completion in zip(requests, check(engine, reference, requests), strict=True):
        assert completion.tokens == drawn_by_hand(reference, request, completion)
    assert engine.sampled_tokens == sum(request.max_tokens for request in requests)


def test_two_seeds_share_no_response_and_ids_past_the_tokenizer_are_like_any_other(start, model):
    requests = [*group([1, 63, 5], 8, 12, "0/0/0"), *group([1, 63, 5], 8, 12, "0/0/1")]
    responses = {tuple(completion.tokens) for completion in check(start(model()), tiny.reference(model()), requests)}
    assert len(responses) == 16 and max(map(max, responses)) >= len(tiny.WORDS)


def test_a_sequence_ends_at_its_own_stop_token_which_it_keeps_and_at_no_other(start, model):
    stop = {5, 60, 61}
    *responses, endless = complete(start(model()), [*group([1, 5], 64, 20, stop_tokens=stop), Request([1, 5], 100)])
    assert {response.tokens[-1] for response in responses if response.stopped} == stop
    assert {len(response.tokens) for response in responses if not response.stopped} == {20}
    assert not stop & {token for response in responses for token in response.tokens[:-1]}
    assert any(tiny.EOS in response.tokens[:-1] for response in responses)
    assert all(response.stopped == (response.tokens[-1] in stop) for response in responses)
    assert len(endless.tokens) == 100 and stop & set(endless.tokens)


def test_a_request_may_record_the_distribution_of_each_token(start, model):
    engine = start(model(), "rollout.prefill_tokens=7", "rollout.max_running=5")
    assert_records_distributions(engine, tiny.reference(model()))


def test_the_plain_tiers_engine_records_them_too(tiny_model):
    engine = PlainEngine(tiny.ours(tiny_model("bloom")), kv_tokens=500)
    assert_records_distributions(engine, tiny.reference(tiny_model("bloom")))


def test_a_stop_string_ends_a_sequence_inside_a_token_or_across_two(start, model):
    engine, decode = start(model()), Decoder(load_tokenizer(model()), ())
    free = complete(engine, requests := group([1, 7], 32, 20))
    strings = ("lu", decode([token for token in free[0].tokens if token in range(3, 50)][:2]))
    stops = StopStrings(strings, decode)
    found = complete(engine, [replace(request, stop_strings=stops) for request in requests])
    for whole, completion in zip(free, found, strict=True):
        ends = [end for end in range(1, 21) if any(string in decode(whole.tokens[:end]) for string in strings)]
        assert (completion.tokens, completion.stopped) == (whole.tokens[: min(ends, default=20)], bool(ends))
    assert found[0].stopped and {each.stopped for each in found} == {True, False}
    assert any(decode(each.tokens).endswith("blue") for each in found)


def test_an_aborted_sequence_never_returns_and_those_that_shared_with_it_go_on(start, model):
    engine, requests = start(model(), "rollout.prefill_tokens=200"), group(LONG, 4, 8)
    ids = [engine.add(request) for request in requests]
    for id in ids[:3]:  # before it is computed, while its prompt is, and while it decodes
        engine.abort(id)
        assert engine.step() == []
    ((id, completion),) = drain(engine).items()
    assert id == ids[3]
    assert_matches(tiny.reference(model()), requests[3:], [completion])
    engine.abort(id)
    engine.abort(engine.add(requests[0]))
    assert not engine.busy and engine.step() == []


@pytest.mark.parametrize("shift", [0, 1])
def test_a_head_in_the_files_counts_even_if_the_configuration_ties_it(start, tmp_path, shift):
    tensors = load_file(file := tiny.save(tmp_path, head_dim=32) / "model.safetensors")
    head = tensors["model.embed_tokens.weight"].roll(shift, 0).clone()
    save_file({name: tensor.clone() for name, tensor in tensors.items()} | {"lm_head.weight": head}, file)
    check(start(tmp_path), tiny.reference(tmp_path), group([1, 4, 9], 2, 5))


def test_bfloat16_is_close(start, model):
    engine = start(model("qwen3"), dtype=torch.bfloat16)
    engine.prepare(1, weights_of(model("qwen3", 1)))()
    check(engine, tiny.reference(model("qwen3", 1)), mixed_requests(), tolerance=0.1)


def test_each_token_has_the_version_that_sampled_it(start, tiny_model):
    """The versions differ in their output heads alone, so that old keys and values are as good as new ones."""
    folder = tiny_model("qwen3", head_dim=32)
    engine, reference, request = start(folder), tiny.reference(folder), Request(tiny.tokens(3), 10)
    heads = [reference.lm_head.weight.detach().roll(version, 0) for version in range(3)]
    engine.add(request)
    for version, steps in ((1, 4), (2, 3)):
        swap = engine.prepare(version, {"lm_head.weight": heads[version]})
        assert [engine.step() for _ in range(steps)] == [[]] * steps
        swap()
    (response,) = drain(engine).values()
    assert (response.versions, response.stopped) == ([0] * 4 + [1] * 3 + [2] * 3, False)
    for place, version in enumerate(response.versions):
        reference.lm_head.weight.data = heads[version]
        expected = tiny.reference_logprobs(reference, request.tokens, response.tokens)[place]
        assert response.logprobs[place] == pytest.approx(expected.item(), abs=1e-5)


def test_nothing_that_older_weights_cached_reaches_a_new_response(start, model):
    engine = start(model(), "rollout.prefill_tokens=280", "rollout.max_running=6")
    half_prefilled, again = group(LONG[:9] + tiny.tokens(291, 1), 2, 5), group(LONG, 2, 5)
    older = [engine.add(request) for request in group(LONG, 2, 30)]
    engine.step()
    engine.step()
    ids = [engine.add(request) for request in half_prefilled]
    engine.step()
    engine.prepare(1, weights_of(model("llama", 1)))()
    ids += [engine.add(request) for request in again]
    finished = drain(engine)
    assert_matches(tiny.reference(model("llama", 1)), half_prefilled + again, [finished[id] for id in ids])
    assert {(len(finished[id].tokens), *set(finished[id].versions)) for id in older} == {(30, 0, 1)}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_patches_add_up_and_take_effect_only_at_the_swap(start, kind, model, family):
    engine = start(model(family), *[REPACKING] * ((kind, family) == ("vllm", "qwen3_moe")))
    reference, requests = tiny.reference(model(family)), group([1, 4, 9], 2, 5)
    for version in (1, 2):
        patches = {
            name: Patch(indices := torch.arange(version, weight.numel(), 7), torch.randn(len(indices)) / 5)
            for name, weight in reference.named_parameters()
            if version == 1 or "mlp" in name
        }
        swap = engine.prepare(version, changes := dict(patches))
        assert not changes and engine.version == version - 1
        check(engine, reference, requests)
        swap()
        for name, patch in patches.items():
            patch(reference.get_parameter(name))
    check(engine, reference, requests)


def test_adapters_travel_alone_whole_or_as_patches(start, model):
    engine = start(model(), "lora.rank=2", "lora.alpha=3", "lora.targets=[k_proj, down_proj]")
    reference, requests = tiny.reference(model()), group([1, 4, 9], 2, 5)
    before = check(engine, reference, requests)
    add_adapters(reference, LoraSettings(rank=2, alpha=3, targets=["k_proj", "down_proj"]))
    adapters = {name: p.detach().normal_(std=0.3) for name, p in reference.named_parameters() if p.requires_grad}
    engine.prepare(1, {name: adapter.clone() for name, adapter in adapters.items()})()
    patches = {name: Patch(torch.tensor([1, 30]), torch.tensor([1.0, -1.0])) for name in adapters if "lora_B" in name}
    for name, patch in patches.items():
        patch(adapters[name])
    engine.prepare(2, patches)()
    after = check(engine, reference, requests)
    assert after[0].logprobs != pytest.approx(before[0].logprobs, abs=0.01)


def test_later_turns_go_on_with_their_own_draws_across_new_weights(start, model):
    engine, reference = start(model(), "rollout.max_running=2"), tiny.reference(model())
    requests = [each for n in range(3) for each in group(LONG[: 5 + 130 * n], 3, 10, n, stop_tokens=range(48, 64))]
    for turns in converse(engine, requests, lambda: engine.prepare(engine.version + 1, {})()):
        assert [set(completion.versions) for _, completion in turns] == [{0}, {1}, {2}]
        for request, completion in turns:
            assert_matches(reference, [request], [completion])
            assert completion.tokens == drawn_by_hand(reference, request, completion)


def test_the_smallest_pool_finishes_what_fits_and_refuses_the_rest_at_once(start, model):
    engine = start(model(), "rollout.kv_tokens=400")
    with pytest.raises(InputError, match="a prompt of 302 tokens with a response of 100 needs"):
        engine.add(Request(tiny.tokens(302), 100))
    requests = [Request(tiny.tokens(300), 100), *group(tiny.tokens(120, 1), 4, 20)]
    completions = check(engine, tiny.reference(model()), requests, tolerance=2e-5)
    assert [len(completion.tokens) for completion in completions] == [100, 20, 20, 20, 20]


def test_broken_weights_are_an_error(start, model):
    engine = start(model())
    engine.prepare(3, {name: weight * torch.nan for name, weight in weights_of(model()).items()})()
    with pytest.raises(Diverged, match="version 3 give NaN"):
        complete(engine, [Request([1], 1)])
