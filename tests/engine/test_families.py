"""The engines on the families that are not shaped like Llama, against transformers on each whole sequence."""

import pytest
import torch

from tailrace.engine.builtin.engine import Engine
from tailrace.engine.interface import complete
from tailrace.engine.plain import PlainEngine
from tailrace.engine.sampler import Sampling
from tests import families, tiny
from tests.engine.engines import assert_matches, check, converse, drain, group, mixed_requests, weights_of

TOLERANCE = 1e-4
RECURRENT = ["qwen3_5_text", "lfm2", "granitemoehybrid"]


def counted(engine):
    sizes = []
    embedding = engine.model.network.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    return sizes


@pytest.mark.parametrize("family", families.CONFIGS)
def test_each_family_matches_transformers_and_computes_a_prompt_once_for_a_batch(tiny_model, family):
    folder = tiny_model(family)
    engine = Engine(tiny.ours(folder), kv_tokens=500, prefill_tokens=7)
    sizes = counted(engine)
    requests = [*group(tiny.tokens(9), 3, 6), *group([*tiny.tokens(9)[:4], 5, 6], 2, 6, "other")]
    check(engine, tiny.reference(folder), requests, TOLERANCE)
    assert sum(sizes) == 9 + 2 + 5 * 5 and len(sizes) == 7


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2", "gemma4_text", "deepseek_v3", *RECURRENT])
def test_the_portable_paths_match_too_and_take_new_weights(monkeypatch, tiny_model, family):
    monkeypatch.setattr("tailrace.kernels.build.library", lambda: None)
    engine, newer = (
        Engine(tiny.ours(tiny_model(family)), kv_tokens=500, prefill_tokens=7),
        tiny.reference(tiny_model(family)),
    )
    generator = torch.Generator().manual_seed(0)
    for parameter in newer.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    engine.load(1, {name: parameter.detach() for name, parameter in newer.named_parameters()})
    check(engine, newer, mixed_requests()[:6], TOLERANCE)


@pytest.mark.parametrize("states", [1, 4, None])
def test_recurrent_states_are_right_through_evictions_and_later_turns(tiny_model, states):
    folder = tiny_model("qwen3_5_text")
    engine = Engine(tiny.ours(folder), kv_tokens=500, prefill_tokens=5, states=states)
    sizes, reference = counted(engine), tiny.reference(folder)
    responses = converse(engine, [*group(tiny.tokens(7), 3, 3), *group(tiny.tokens(7)[:4], 1, 3)], lambda: None)
    for turns in responses:
        assert_matches(reference, *zip(*turns, strict=True), TOLERANCE)
    assert engine.scheduler.tree.states.free == (states or 256)
    once = sum(len(request.tokens) + 2 for request, _ in (turns[-1] for turns in responses)) - 2 * 7 - 4
    assert sum(sizes) == once if states is None else sum(sizes) > once


def test_layers_that_share_keys_share_their_memory(tiny_model):
    stores = Engine(tiny.ours(tiny_model("gemma4_text")), kv_tokens=100)._storage.keys
    assert [writes for _, writes in stores] == [True, True, False, False]
    assert stores[2][0] is stores[0][0] and stores[3][0] is stores[1][0]


@pytest.mark.parametrize("family", ["bloom", "mamba", "llama4_text"])
def test_the_plain_engine_matches_transformers_within_its_limits(tiny_model, family):
    model = tiny.ours(tiny_model(family))
    assert not model.shares_prefixes and model.fit.own_cache
    engine = PlainEngine(model, kv_tokens=60, max_running=4)
    requests = mixed_requests(sampling=Sampling(0.8), stop_tokens=range(8))
    completions = check(engine, tiny.reference(tiny_model(family)), requests, TOLERANCE)
    assert {completion.stopped for completion in completions} == {True, False}
    assert engine.sampled_tokens == sum(len(completion.tokens) for completion in completions)


def test_the_plain_engine_draws_as_the_other_does_and_takes_weights_and_aborts(tiny_model):
    plain, packed = PlainEngine(tiny.ours(tiny_model()), kv_tokens=999), Engine(tiny.ours(tiny_model()), kv_tokens=999)
    plain.model.network = tiny.reference(tiny_model())
    requests = group(tiny.tokens(5), 3, 8)
    assert [c.tokens for c in complete(plain, requests)] == [c.tokens for c in complete(packed, requests)]
    kept, aborted = (plain.add(request) for request in requests[:2])
    plain.step()
    plain.abort(aborted)
    plain.prepare(1, weights_of(tiny_model("llama", 1)))()
    (finished,) = drain(plain).values()
    assert finished.id == kept and finished.versions == [0] + [1] * 7
    check(plain, tiny.reference(tiny_model("llama", 1)), requests)
