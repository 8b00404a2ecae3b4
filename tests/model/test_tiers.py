import shutil

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama import modeling_llama as llama

from tailrace.model import anatomy, tiers
from tailrace.model.adapter import Tier
from tailrace.model.anatomy import Unsupported
from tailrace.model.fast import swapping
from tailrace.model.loading import empty_network
from tailrace.model.logits import LogitTransform
from tailrace.model.miniature import shrink
from tailrace.model.tiers import check_context, choose_tier
from tests import families, tiny


@pytest.fixture
def choose(monkeypatch):
    """choose(family, **config) -> its fit, found anew."""
    monkeypatch.setattr(tiers, "_fits", {})
    return lambda family, **changes: choose_tier(AutoConfig.for_model(family, **tiny.SHAPE | changes))


def test_a_loaded_model_does_not_change_when_its_file_is_overwritten(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    model = tiny.ours(folder)
    shutil.copyfile(tiny_model("llama", 1) / "model.safetensors", folder / "model.safetensors")
    torch.testing.assert_close(model.network.state_dict(), tiny.ours(tiny_model()).network.state_dict(), atol=0, rtol=0)
    assert model.head.weight is model.network.model.embed_tokens.weight


@pytest.mark.parametrize("family", families.CONFIGS)
def test_the_named_families_share_prefixes_and_their_mixtures_can_be_replayed(tiny_model, family):
    fit = tiny.ours(tiny_model(family)).fit
    assert fit.tier == (Tier.PACKED if family in ("phi", "gpt2") else Tier.FAST)
    has_experts = any("experts" in name for name, _ in families.build(family).named_modules())
    assert (fit.no_routing is None) == has_experts
    assert bool(fit.towers) == (family in families.MULTIMODAL)


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("cohere", {"logit_scale": 0.0625}, LogitTransform(0.0625)),
        ("granite", {"logits_scaling": 8.0}, LogitTransform(0.125)),
        ("granite", {"logits_scaling": 32}, LogitTransform(1 / 32)),  # which the miniature takes for a length
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 30.0}, LogitTransform(1.0, 30.0)),
    ],
)
def test_what_a_family_does_to_its_logits_is_measured(choose, family, changes, expected):
    assert choose(family, **changes).logits == expected


def test_logits_that_are_clipped_only_when_large_are_refused(choose, monkeypatch):
    def clipped(self, **inputs):
        outputs = forward(self, **inputs)
        outputs.logits = outputs.logits.clamp(-200, 200)
        return outputs

    forward = llama.LlamaForCausalLM.forward
    monkeypatch.setattr(llama.LlamaForCausalLM, "forward", clipped)
    with pytest.raises(Unsupported, match="does more to its logits"):
        choose("llama")


def test_chunks_of_thousands_of_tokens_move_a_model_down_to_the_plain_tier(choose):
    shape = {**tiny.OTHERS["llama4_text"], "attn_temperature_tuning": False, "moe_layers": []}
    fit = choose("llama4_text", **shape | {"attention_chunk_size": 8192})
    assert fit.tier == Tier.PLAIN and "logits differ" in str(fit)
    full = {"attention_chunk_size": None, "layer_types": ["full_attention"] * 2}
    assert choose("llama4_text", **shape | full).tier == Tier.PACKED


def test_a_long_feature_is_caught_whatever_its_setting_is_called(choose, monkeypatch):
    """This one depends on a token's place in the row, which in a packed row is not its position."""

    def fading(self, hidden_states, **others):
        far = torch.arange(hidden_states.shape[1]) >= self.self_attn.config.horizon
        return forward(self, hidden_states * (1 - 0.5 * far[:, None]), **others)

    forward = llama.LlamaDecoderLayer.forward
    monkeypatch.setattr(llama.LlamaDecoderLayer, "forward", fading)
    fit = choose("llama", horizon=50_000)
    assert fit.tier == Tier.PLAIN and not fit.own_cache


def test_a_keyword_that_attention_does_not_honour_moves_a_model_down(choose, monkeypatch):
    forward = llama.LlamaAttention.forward
    monkeypatch.setattr(swapping, "_ATTENTIONS", frozenset())
    monkeypatch.setattr(llama.LlamaAttention, "forward", lambda *a, **k: forward(*a, **k, slopes=torch.ones(4)))
    fit = choose("llama")
    assert (fit.tier, fit.reason) == (Tier.PLAIN, "its attention takes slopes")


def test_a_stand_in_that_no_longer_matches_its_class_is_not_used(choose, monkeypatch):
    forward = llama.LlamaMLP.forward
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, x: 1.05 * forward(self, x))
    fit = choose("llama")
    assert fit.tier == Tier.PACKED and "It is not fast, because its logits differ" in str(fit)


def test_a_wrong_gradient_is_caught_where_the_logits_are_right(choose, monkeypatch):
    forward = llama.LlamaMLP.forward
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, x: forward(self, 0.8 * x + 0.2 * x.detach()))
    fit = choose("llama")
    assert fit.tier == Tier.PACKED and "gradient" in fit.reason


def test_a_recurrence_without_a_stand_in_would_leak_and_so_is_plain(choose, monkeypatch):
    monkeypatch.setattr("tailrace.model.recurrent.STAND_INS", {})
    assert choose("lfm2", **families.TEXT["lfm2"]).tier == Tier.PLAIN


def test_a_model_that_sees_the_future_is_refused(choose):
    with pytest.raises(Unsupported, match="its logits differ"):
        choose("gemma3_text", head_dim=8, use_bidirectional_attention=True)


@pytest.mark.parametrize(
    ("family", "changes", "layers"),
    [
        ("llama", {"num_hidden_layers": 126, "hidden_size": 16384, "num_attention_heads": 128}, 2),
        ("deepseek_v3", {}, 3),
        ("granitemoehybrid", {"layer_types": (["mamba"] * 7 + ["attention"]) * 4, "mamba_d_state": 128}, 3),
        ("qwen3_next", {"num_hidden_layers": 96}, 3),
        ("gemma4_text", {"num_hidden_layers": 60, "num_kv_shared_layers": 18}, 7),
    ],
)
def test_the_miniature_of_a_large_model_has_only_its_kinds_of_layer(family, changes, layers):
    miniature = shrink(AutoConfig.for_model(family, **changes))
    network = miniature.build("eager")
    assert len(anatomy.decoder_layers(network)) == layers and not miniature.still_long
    assert sum(parameter.numel() for parameter in network.parameters()) < 12e6


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({"max_position_embeddings": 300, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 300),
        (
            {
                "rope_parameters": {
                    "rope_type": "longrope",
                    "factor": 4.0,
                    "original_max_position_embeddings": 512,
                    "short_factor": [1.0] * 4,
                    "long_factor": [3.0] * 4,
                }
            },
            512,
        ),
    ],
)
def test_rope_that_changes_with_the_length_is_accepted_only_up_to_that_length(choose, changes, limit):
    assert choose("llama", **changes).tier == Tier.FAST
    config = AutoConfig.for_model("llama", **tiny.SHAPE | changes)
    check_context(config, limit)
    with pytest.raises(Unsupported, match=f"past {limit} positions"):
        check_context(config, limit + 1)


def test_a_routing_bias_is_neither_rounded_nor_trained_however_it_is_loaded(tiny_model):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
    folder = tiny_model("minimax_m2", **experts)
    networks = [tiny.ours(folder, torch.bfloat16).network, empty_network(folder, torch.bfloat16, "eager")]
    assert {buffer.dtype for each in networks for name, buffer in each.named_buffers() if "bias" in name} == {
        torch.float32
    }
    network = tiny.ours(tiny_model("ernie4_5_moe", moe_num_experts=4, moe_k=2, moe_intermediate_size=16)).network
    frozen = [name for name, parameter in network.named_parameters() if not parameter.requires_grad]
    assert frozen and all(name.endswith("e_score_correction_bias") for name in frozen)
