import dataclasses
import json
import random
import re
from pathlib import Path

import pytest

from tailrace.config import load_settings
from tailrace.engine.memory import longest_sequence
from tailrace.memory.footprint import Models
from tests.memory.published import GB, footprint, plan, ways, worker

RECIPES = Path(__file__).parents[2] / "recipes"
SMALL, LARGE = "model.path=Qwen3-0.6B", "model.path=Qwen3-8B"
LONG, VAL, ONE = "rollout.max_response_tokens=8192", "data.val=val.jsonl", "devices=1"
TOKEN = 36 * 2 * 8 * 128 * 2  # the keys and values of Qwen3-8B


def command_of(recipe):
    """Return the settings of the command with which a recipe opens."""
    text = (RECIPES / recipe).read_text().replace("\\\n#", "")
    return [RECIPES / recipe, *re.search(rf"tailrace train recipes/{recipe}(.*)", text)[1].split()]


@pytest.mark.parametrize(
    ("name", "billions"), [("Qwen3-0.6B", 0.596), ("Qwen3-8B", 8.19), ("Qwen3-30B-A3B", 30.53), ("SmolVLM-256M", 0.256)]
)
def test_the_configurations_have_the_published_sizes(name, billions):
    assert footprint(name).parameters + footprint(name).tower.parameters == pytest.approx(billions * GB, rel=0.003)


def test_the_8b_recipe_leaves_each_engine_200_000_tokens_on_80_gb():
    found = plan(*command_of("dapo-qwen3-8b.yaml"), "devices=8", memory=80)
    engines = [each for each in found.workers if each.pool]
    assert found.fits and len(engines) == 4
    assert all(each.pool.kv_tokens >= 200_000 and each.pool.bytes == each.pool.kv_tokens * TOKEN for each in engines)


def test_an_engine_has_room_for_the_greedy_response_of_remax():
    def kv_tokens(*words):
        return [each.pool.kv_tokens for each in plan(SMALL, ONE, *words, memory=80).workers if each.pool]

    four = "rollout.group_size=4"
    assert kv_tokens(four) < kv_tokens(four, "algorithm=remax") == kv_tokens("rollout.group_size=5")


def test_the_30b_recipe_fits_32_devices_of_80_gb():
    found = plan(*command_of("dapo-qwen3-30b-a3b.yaml"), memory=80)
    assert found.fits and len(found.used) == 32
    assert worker(found, "rollout").parts["weights"] == pytest.approx(61.06 * GB / 4, rel=0.001)
    assert worker(found, "rollout").pool.kv_tokens > 1_000_000


@pytest.mark.parametrize("recipe", sorted(each.name for each in RECIPES.glob("*.yaml") if "qwen3" not in each.name))
def test_every_other_recipe_fits_one_device_of_24_gb_and_a_laptop(recipe):
    found = plan(RECIPES / recipe, ONE, memory=24)
    assert found.fits and not any(each.cramped or each.streams for each in found.workers)
    assert plan(RECIPES / recipe, memory=32, kind="cpu").fits


def test_qwen3_0_6b_fits_24_gb_with_validation_and_gsm8ks_advice_fits_80():
    assert plan(SMALL, VAL, ONE, memory=24).fits
    found = plan(SMALL, VAL, ONE, memory=24 * 2**30 / GB)
    assert found.fits and not any(each.cramped or each.streams for each in found.workers)
    assert worker(found, "rollout").pool.kv_tokens > worker(found, "validator").pool.kv_tokens
    advised = re.findall(r"\b[a-z]+\.[a-z_]+=\S*[^\s.]", (RECIPES / "gsm8k.yaml").read_text().partition("On a GPU")[2])
    assert "model.path=Qwen/Qwen2.5-1.5B-Instruct" in advised
    assert plan(RECIPES / "gsm8k.yaml", *advised, ONE, memory=80).fits


@pytest.mark.parametrize(
    ("words", "on_device", "on_host"),
    [
        ([], 18, 0),
        (["train.offload_optimizer=true"], 6, 12),
        (["train.workers=4", "train.shards=4"], 16 / 4, 0),
        (["train.workers=4", "train.shards=4", "train.offload_optimizer=true"], 8 / 4, 8 / 4),
        # As peft counts those adapters. The host holds the embeddings twice while they are exported.
        (["lora.rank=16"], 2 + 18 * 43_646_976 / 8.19e9, 6 * 151_936 * 4096 / 8.19e9),
    ],
)
def test_a_trainers_bytes_for_each_parameter(words, on_device, on_host):
    trainer, parameters = worker(plan(LARGE, "algorithm=sft", *words, memory=80), "trainer"), 8.19e9
    assert trainer.resident_bytes / parameters == pytest.approx(on_device, rel=0.001)
    assert trainer.host_bytes / parameters == pytest.approx(on_host, abs=0.1)


def test_the_micro_batch_is_the_largest_that_fits_and_checkpointing_allows_a_larger_one():
    def tokens(*words, memory, **more):
        return plan(SMALL, "train.groups_per_step=32", *words, memory=memory, **more).micro_batch_tokens

    assert [tokens(memory=memory) for memory in (80, 24, 20)] == [16384, 4096, 2048]
    assert tokens("train.activation_checkpointing=true", memory=24) == 16384
    assert tokens("train.micro_batch_tokens=100", memory=80) == 100
    assert [tokens(memory=memory, kind="cpu") for memory in (256, 1)] == [1536, 1536]


def test_a_pool_is_no_larger_than_is_useful_and_no_smaller_than_one_sequence():
    def pool(*words, memory):
        return worker(plan(LARGE, *words, memory=memory), "rollout").pool

    assert pool(memory=80).kv_tokens == 17 * 1024 + 128 * (256 + 16)
    assert pool(memory=10).kv_tokens == 1024 + 256
    assert pool("rollout.kv_tokens=5000", memory=10).kv_tokens == 5000
    assert pool("rollout.engine=vllm", memory=80).bytes == (128 * (1280 + 128) + 128) * TOKEN
    assert pool("rollout.engine=vllm", memory=10).bytes == (1280 + 2 * 128) * TOKEN
    assert pool("rollout.engine=vllm", "rollout.tensor_parallel=4", memory=80).bytes == 180_352 * TOKEN / 4
    on_cpu = worker(plan(SMALL, LONG, memory=64, kind="cpu"), "rollout").pool
    assert on_cpu.bytes == pytest.approx(64 * GB / 8, rel=0.001)


def test_only_a_device_without_fused_masked_attention_keeps_room_for_a_chunks_scores():
    cuda, npu = (worker(plan(LARGE, LONG, memory=80, kind=kind), "rollout") for kind in ("cuda", "npu"))
    assert npu.parts["activations"] - cuda.parts["activations"] > 1024 * 9216 * 32 * 4


def test_an_agents_sequence_is_as_long_as_the_model_and_the_pool_allow():
    def context(*words):
        return longest_sequence(load_settings("agent.command=agent.sh", *words), 32768)

    assert [context(), context("agent.max_context_tokens=100000")] == [16384, 32768]
    assert context("rollout.kv_tokens=5000") == 5000
    assert worker(plan(LARGE, "agent.command=agent.sh", memory=10), "rollout").pool.kv_tokens == 16384


def test_windows_take_less_and_recurrent_states_limit_the_running_sequences():
    def pool(memory, **changes):
        models = Models(dataclasses.replace(footprint("Qwen3-8B"), **changes))
        return worker(plan(LONG, memory=memory, models=models), "rollout").pool

    assert pool(40, windows={None: TOKEN // 12, 128: 5 * TOKEN // 12}).kv_tokens > 4 * pool(40).kv_tokens
    hybrid = {"windows": {None: TOKEN // 8}, "state": 12 * 10**6}
    assert pool(80, **hybrid).max_running == 128
    short = pool(28, **hybrid)
    assert 1 < short.max_running < 128
    assert short.max_running * 2 * 48 * 10**6 == pytest.approx(short.bytes / 2, rel=0.03)


def test_when_a_device_is_short_the_validator_and_the_reference_hold_no_copy_there():
    words = LARGE, "lora.rank=16", "train.activation_checkpointing=true", VAL, ONE
    roomy, short = (plan(*words, memory=memory) for memory in (80, 56))
    assert roomy.fits and short.fits
    assert [worker(each, "validator").streams for each in (roomy, short)] == [False, True]
    assert worker(short, "validator").parts["weights"] < 0.2 * worker(roomy, "validator").parts["weights"]
    assert worker(plan(SMALL, "algorithm.kl_coef=0.1", ONE, memory=20), "reference").streams


@pytest.mark.parametrize(
    ("words", "memory", "first"),
    [
        ([SMALL, ONE, "rollout.kv_tokens=500000"], 24, {"rollout.kv_tokens": None}),
        ([SMALL, ONE, LONG], 28, {"train.activation_checkpointing": True}),
        (["model.path=Qwen2.5-1.5B", ONE], 32, {"train.offload_optimizer": True}),
        ([LARGE, ONE], 80, {"lora.rank": 16}),
        (["model.path=Qwen3-30B-A3B", ONE], 40, None),
    ],
)
def test_every_way_that_is_advised_fits_when_it_is_typed_in(words, memory, first):
    assert not plan(*words, memory=memory).fits
    advised = ways(*words, memory=memory)
    assert advised and first in (None, advised[0])
    for way in advised:
        assert plan(*words, *(f"{key}={json.dumps(value)}" for key, value in way.items()), memory=memory).fits


def test_more_memory_never_undoes_a_fit_and_pools_never_overfill_a_device():
    rng = random.Random(0)
    options = [LONG, VAL, "lora.rank=8", "algorithm.kl_coef=0.1", "rollout.workers=3", "rollout.engine=vllm"]
    options += ["train.workers=2", "train.offload_optimizer=true", "distill.teacher=Qwen3-8B", "agent.command=agent.sh"]
    for _ in range(25):
        words = [SMALL, f"devices={rng.randint(1, 4)}", *rng.sample(options, 4)]
        plans = [plan(*words, memory=memory) for memory in (8, 16, 24, 40, 80, 160, 320)]
        assert [each.fits for each in plans] == sorted(each.fits for each in plans), words
        assert plans[-1].fits, words
        for found in plans:
            for device in found.overfull:
                assert all(each.pool.kv_tokens < 17_000 for each in found.on(device) if each.pool), words
