"""Training the families that are not shaped like Llama, against transformers on padded whole paths."""

import peft
import pytest
import torch

from tailrace.config import load_settings
from tailrace.trainer.batches import micro_batches
from tailrace.trainer.frozen import FrozenModel
from tailrace.trainer.objective import Scope
from tailrace.trainer.parts import Part
from tests import families, tiny
from tests.trainer import plain
from tests.trainer.common import backward, make_trainer, make_tree, random_tree

PLAIN = ["bloom", "mamba"]
NAMED = ["qwen3_5", "qwen3_next", "lfm2", "gpt_oss", "gemma2", "gemma4", "deepseek_v3", "glm4_moe", "mixtral", "phi"]
NAMED += ["olmo3", "granitemoehybrid", "smollm3", "mistral3"]


def assert_gradients_match(gradients, reference):
    expected = {name: each.grad for name, each in reference.named_parameters() if each.grad is not None}
    scale = max(gradient.abs().max() for gradient in expected.values())
    assert scale > 1e-3
    torch.testing.assert_close(gradients, expected, atol=1e-4 * scale, rtol=0)


@pytest.mark.parametrize("family", [*families.CONFIGS, *PLAIN])
def test_each_family_has_the_loss_and_gradient_of_the_plain_loop_and_can_teach(tiny_model, family):
    folder, words = tiny_model(family), ["rollout.temperature=0.7", "train.micro_batch_tokens=30"]
    groups, reference = [random_tree(1), random_tree(2)], tiny.reference(folder)
    expected = next(plain.Plain(load_settings(*words), reference, None).losses(groups))
    expected.backward()
    metrics, gradients = backward(make_trainer(folder, *words), groups)
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert_gradients_match(gradients, reference)

    (scores,) = FrozenModel(tiny.ours(folder), load_settings(*words), 64).score(groups[0])
    outputs = plain.outputs(reference, groups[:1], 0.7)
    torch.testing.assert_close(
        scores, torch.cat(list(map(plain.logprobs, outputs.values()))).float(), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2", "gemma4_text", "deepseek_v3", "qwen3_next"])
@pytest.mark.parametrize("attention_path", ["tiles", "varlen"], indirect=True)
def test_the_paths_of_accelerators_match_too_with_activation_checkpointing(attention_path, tiny_model, family):
    groups, reference = [random_tree(3)], tiny.reference(tiny_model(family))
    next(plain.Plain(load_settings(), reference, None).losses(groups)).backward()
    _, gradients = backward(make_trainer(tiny_model(family), "train.activation_checkpointing=true"), groups)
    assert_gradients_match(gradients, reference)


@pytest.mark.parametrize("family", NAMED)
@pytest.mark.parametrize("lora", [0, 3])
def test_the_export_is_the_trained_model_with_or_without_adapters(tiny_model, tmp_path, family, lora):
    folder, adapter, ids = tiny_model(family), tmp_path / "adapter" if lora else None, tiny.tokens(9)
    trainer = make_trainer(folder, f"lora={lora}")
    trainer.step([random_tree(1)], 1e-2)
    (target := tmp_path / "model").mkdir()
    trainer.policy.export(folder, target, adapter)
    group = make_tree([(9, None, None), (4, 0, 0)], [1.0])
    trained = trainer.policy.measure([Part.whole(group)], ["old_logprobs"])["old_logprobs"]
    models = [
        tiny.reference(target),
        *([peft.PeftModel.from_pretrained(tiny.reference(folder), adapter)] if lora else []),
    ]
    for model in models:
        found = tiny.reference_logprobs(model, ids, group.segments[1].tokens.tolist())
        torch.testing.assert_close(found, trained, atol=1e-4, rtol=0)
    assert (
        tiny.reference_logprobs(tiny.reference(folder), ids, group.segments[1].tokens.tolist()) - trained
    ).norm() > 0.01


@pytest.mark.parametrize("family", NAMED)
def test_bfloat16_trains_close_to_float32(tiny_model, family):
    exact, rounded = (
        backward(make_trainer(tiny_model(family), dtype=dtype), [random_tree(1)])
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert rounded[0]["entropy"] == pytest.approx(exact[0]["entropy"], abs=0.05)
    assert (
        torch.cosine_similarity(*(torch.cat([g.flatten() for g in each[1].values()]) for each in (exact, rounded)), 0)
        > 0.8
    )


def test_the_plain_tier_counts_each_path_and_its_padding_against_the_budget():
    group = make_tree([(10, None, None), (31, 0, 0), *((3, 0, n) for n in range(1, 7))], [0.0] * 7)
    batches = micro_batches([Part.whole(group)], 50, Scope.TOKEN, padded=True)
    shapes = [[length for part in batch for length in part.paths] for batch in batches]
    assert sorted(length for shape in shapes for length in shape) == [12] * 6 + [40]
    assert all(len(shape) * max(shape) <= 50 for shape in shapes)
