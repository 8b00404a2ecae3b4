"""What every engine must do. The reference is plain transformers, and the sampler applied to its logits."""

from itertools import islice

import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace import InputError
from tailrace.comm.deltas import Patch
from tailrace.config.settings import LoraSettings
from tailrace.engine.interface import Request
from tailrace.engine.sampler import Sampling, draws, sample
from tailrace.errors import Diverged
from tailrace.model.lora import add_adapters
from tests import tiny
from tests.engine.engines import REPACKING, assert_matches, drain, weights_of

LONG = tiny.tokens(280)  # more than two of vLLM's blocks, so that it is cached


def mixed_requests():
    return [Request(n, tiny.tokens(length, n), 1 + n % 3, 12, str(n)) for n, length in enumerate([1, 9, 3, 40, 5])]


def drawn_by_hand(reference, request, index, response, sampling):
    """The token that the request's seed picks at each place where the model wrote one."""
    logits = reference(torch.tensor([request.prompt + response.tokens])).logits[0, len(request.prompt) - 1 : -1]
    uniforms = torch.tensor(list(islice(draws(f"{request.seed}/{index}"), len(response.logprobs))))
    return sample(logits[response.loss_mask].detach(), uniforms, sampling)[0].tolist()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_matches_transformers_before_and_after_new_weights(start, kind, model, family):
    words = [REPACKING] if (kind, family) == ("vllm", "qwen3_moe") else []
    limits = ["rollout.prefill_tokens=7", "rollout.max_running=5"]
    engine = start(model(family), *words, *limits, stop=range(8), sampling=Sampling(0.8))
    assert_matches(tiny.reference(model(family)), mixed_requests(), drain(engine, *mixed_requests()), 0.8)
    engine.prepare(1, weights_of(model(family, 1)))()
    assert_matches(tiny.reference(model(family, 1)), mixed_requests(), drain(engine, *mixed_requests()), 0.8)


@pytest.mark.parametrize("sampling", [Sampling(0.5, 3), Sampling(1.5, None, 0.4), Sampling(0)], ids=str)
def test_seeds_decide_the_tokens_and_truncation_does_not_change_their_log_probabilities(start, model, sampling):
    engine, reference = start(model(), "rollout.prefill_tokens=7", sampling=sampling), tiny.reference(model())
    finished = drain(engine, *mixed_requests())
    assert_matches(reference, mixed_requests(), finished, sampling.temperature or 1)
    for request in mixed_requests():
        for index, response in enumerate(finished[request.id]):
            assert response.tokens == drawn_by_hand(reference, request, index, response, sampling)
    assert engine.sampled_tokens == 12 * sum(request.group_size for request in mixed_requests())


def test_two_seeds_share_no_response_and_ids_past_the_tokenizer_are_like_any_other(start, model):
    requests = [Request(n, [1, 63, 5], 8, 12, f"0/0/{n}") for n in range(2)]
    finished = drain(start(model()), *requests)
    responses = {tuple(response.tokens) for group in finished.values() for response in group}
    assert len(responses) == 16 and max(map(max, responses)) >= len(tiny.WORDS)
    assert_matches(tiny.reference(model()), requests, finished)


def test_an_response_ends_at_a_stop_token_which_it_keeps_and_at_no_other(start, model):
    stop = {5, 60, 61}
    responses = drain(start(model(), stop=stop), Request(0, [1, 5], 64, 20))[0]
    assert {response.tokens[-1] for response in responses if response.stopped} == stop
    assert {len(response.tokens) for response in responses if not response.stopped} == {20}
    assert not stop & {token for response in responses for token in response.tokens[:-1]}
    assert any(tiny.EOS in response.tokens[:-1] for response in responses)
    assert all(response.stopped == (response.tokens[-1] in stop) for response in responses)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_head_in_the_files_counts_even_if_the_configuration_ties_it(start, tmp_path, shift):
    tensors = load_file(file := tiny.save(tmp_path, head_dim=32) / "model.safetensors")
    head = tensors["model.embed_tokens.weight"].roll(shift, 0).clone()
    save_file({name: tensor.clone() for name, tensor in tensors.items()} | {"lm_head.weight": head}, file)
    request = Request(0, [1, 4, 9], 2, 5)
    assert_matches(tiny.reference(tmp_path), [request], drain(start(tmp_path), request))


def test_bfloat16_is_close(start, model):
    engine = start(model("qwen3"), dtype=torch.bfloat16)
    engine.prepare(1, weights_of(model("qwen3", 1)))()
    finished = drain(engine, *mixed_requests())
    assert_matches(tiny.reference(model("qwen3", 1)), mixed_requests(), finished, tolerance=0.1)


def test_each_token_has_the_version_that_sampled_it(start, tiny_model):
    """The versions differ in their output heads alone, so that old keys and values are as good as new ones."""
    folder = tiny_model("qwen3", head_dim=32)
    engine, reference, request = start(folder), tiny.reference(folder), Request(0, tiny.tokens(3), 1, 10)
    heads = [reference.lm_head.weight.detach().roll(version, 0) for version in range(3)]
    engine.add(request)
    for version, steps in ((1, 4), (2, 3)):
        swap = engine.prepare(version, {"lm_head.weight": heads[version]})
        assert [engine.step() for _ in range(steps)] == [[]] * steps
        swap()
    (response,) = drain(engine)[0]
    assert (response.versions, response.stopped) == ([0] * 4 + [1] * 3 + [2] * 3, False)
    for place, version in enumerate(response.versions):
        reference.lm_head.weight.data = heads[version]
        expected = tiny.reference_logprobs(reference, request.prompt, response.tokens)[place]
        assert response.logprobs[place] == pytest.approx(expected.item(), abs=1e-5)


def test_nothing_that_older_weights_cached_reaches_a_new_group(start, model):
    engine = start(model(), "rollout.prefill_tokens=280", "rollout.max_running=6")
    half_prefilled, again = Request(1, tiny.tokens(300, 1), 2, 5), Request(2, LONG, 2, 5)
    engine.add(Request(0, LONG, 2, 30))
    engine.step()
    engine.step()
    engine.add(half_prefilled)
    engine.step()
    engine.prepare(1, weights_of(model("llama", 1)))()
    finished = drain(engine, again)
    assert_matches(tiny.reference(model("llama", 1)), [half_prefilled, again], finished)
    assert {(len(response.tokens), *set(response.versions)) for response in finished[0]} == {(30, 0, 1)}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_patches_add_up_and_take_effect_only_at_the_swap(start, kind, model, family):
    engine = start(model(family), *[REPACKING] * ((kind, family) == ("vllm", "qwen3_moe")))
    reference, request = tiny.reference(model(family)), Request(0, [1, 4, 9], 2, 5)
    for version in (1, 2):
        patches = {
            name: Patch(indices := torch.arange(version, weight.numel(), 7), torch.randn(len(indices)) / 5)
            for name, weight in reference.named_parameters()
            if version == 1 or "mlp" in name
        }
        swap = engine.prepare(version, changes := dict(patches))
        assert not changes and engine.version == version - 1
        assert_matches(reference, [request], drain(engine, request))
        swap()
        for name, patch in patches.items():
            patch(reference.get_parameter(name))
    assert_matches(reference, [request], drain(engine, request))


def test_adapters_travel_alone_whole_or_as_patches(start, model):
    engine = start(model(), "lora.rank=2", "lora.alpha=3", "lora.targets=[k_proj, down_proj]")
    reference, request = tiny.reference(model()), Request(0, [1, 4, 9], 2, 5)
    before = drain(engine, request)
    assert_matches(reference, [request], before)
    add_adapters(reference, LoraSettings(rank=2, alpha=3, targets=["k_proj", "down_proj"]))
    adapters = {name: p.detach().normal_(std=0.3) for name, p in reference.named_parameters() if p.requires_grad}
    engine.prepare(1, {name: adapter.clone() for name, adapter in adapters.items()})()
    patches = {name: Patch(torch.tensor([1, 30]), torch.tensor([1.0, -1.0])) for name in adapters if "lora_B" in name}
    for name, patch in patches.items():
        patch(adapters[name])
    engine.prepare(2, patches)()
    assert_matches(reference, [request], after := drain(engine, request))
    assert after[0][0].logprobs != pytest.approx(before[0][0].logprobs, abs=0.01)


def test_turns_wait_for_replies_and_go_on_with_their_own_draws(start, model):
    def turns(response):
        return sum(token >= 48 and own for token, own in zip(response.tokens, response.loss_mask, strict=True))

    engine, finished = start(model(), "rollout.max_running=2", stop=range(48, 64)), {}
    requests = [Request(n, LONG[: 5 + 130 * n], 3, 30, str(n), True, [[], [9, 9], [8]]) for n in range(3)]
    for request in requests:
        engine.add(request)
    while engine.groups:
        while engine.busy:
            finished |= {request.id: responses for request, responses in engine.step()}
        assert bool(engine.turns) == bool(engine.groups)
        engine.prepare(engine.version + 1, {})()
        while engine.turns:
            request, index, response = engine.turns.pop()
            engine.reply(request.id, index, tiny.tokens(6, index) if turns(response) < 2 + index else None)
    assert_matches(reference := tiny.reference(model()), requests, finished)
    for request in requests:
        for index, response in enumerate(finished[request.id]):
            written = [token for token, own in zip(response.tokens, response.loss_mask, strict=True) if own]
            assert written == drawn_by_hand(reference, request, index, response, Sampling())
            assert len(response.tokens) <= 30 and response.loss_mask[-1] and response.loss_mask[0] == (index == 0)
            assert not response.stopped or turns(response) == 2 + index
            assert len(set(response.versions)) >= turns(response)
    assert {response.stopped for responses in finished.values() for response in responses} == {True, False}


def test_the_smallest_pool_finishes_what_fits_and_refuses_the_rest_at_once(start, model):
    engine = start(model(), "rollout.kv_tokens=400")
    with pytest.raises(InputError, match="a prompt of 302 tokens with an answer of 100 needs"):
        engine.add(Request(9, tiny.tokens(302), 1, 100))
    requests = [Request(0, tiny.tokens(300), 1, 100), Request(1, tiny.tokens(120, 1), 4, 20)]
    finished = drain(engine, *requests)
    assert_matches(tiny.reference(model()), requests, finished, tolerance=2e-5)
    assert [len(response.tokens) for n in (0, 1) for response in finished[n]] == [100, 20, 20, 20, 20]


def test_broken_weights_are_an_error(start, model):
    engine = start(model())
    engine.prepare(3, {name: weight * torch.nan for name, weight in weights_of(model()).items()})()
    with pytest.raises(Diverged, match="version 3 give NaN"):
        drain(engine, Request(0, [1], 1, 1))
