"""Small random models of the families that are not shaped like Llama, each with every feature switched on.

They have the tokenizer of `tests.tiny`, and their files name tensors as the published checkpoints do.
"""

import copy
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tailrace.model.loading import network_class
from tests.tiny import SHAPE, save_tokenizer

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
IMAGE, VIDEO, IMAGE_START, IMAGE_END = 60, 61, 62, 63

_MIXED = {"sliding_window": 4, "layer_types": [SLIDING, FULL]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN3_5 = {**_DELTA, "rope_parameters": {**_MROPE, "partial_rotary_factor": 0.5}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "conv_bias": True}
_BIASED_ROUTER = {
    "num_hidden_layers": 3,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 16,
    "routed_scaling_factor": 1.5,
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "q_lora_rank": 20,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.2,
    "tie_word_embeddings": True,
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "sliding_window": 4,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "head_dim": 8,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "vocab_size_per_layer_input": 64,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 3.0,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.15}
_VIT = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VIT = {**_TOWER, "depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
_QWEN_IDS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": IMAGE_START,
    "vision_end_token_id": IMAGE_END,
}

TEXT = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": {**_QWEN3_5, **_EXPERTS, "shared_expert_intermediate_size": 24},
    "qwen3_next": {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 24, "mlp_only_layers": [0]},
    "lfm2": {**_CONVOLUTIONS, "block_multiple_of": 16},
    "lfm2_moe": {**_CONVOLUTIONS, **_EXPERTS, "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "gpt_oss": {
        **_MIXED,
        **_LOCAL_EXPERTS,
        "head_dim": 16,
        "swiglu_limit": 1.0,
        "max_position_embeddings": 1024,
        "rope_parameters": {**_YARN, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    },
    "gemma2": {
        **_MIXED,
        "head_dim": 8,
        "query_pre_attn_scalar": 12,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma4_text": _GEMMA4,
    "deepseek_v3": {
        **_LATENT,
        **_BIASED_ROUTER,
        "first_k_dense_replace": 1,
        "max_position_embeddings": 1024,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "glm4": {"head_dim": 16},
    "glm4_moe": {**_BIASED_ROUTER, "head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": {**_LATENT, **_BIASED_ROUTER},
    "mixtral": {**_LOCAL_EXPERTS, "sliding_window": 4},
    "phi": {"qk_layernorm": True},
    "phi3": {"sliding_window": 4, "partial_rotary_factor": 0.5},
    "olmo2": {},
    "olmo3": _MIXED,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "clip_qkv": 1.0},
    "granite": {**_MULTIPLIERS, "attention_bias": True, "mlp_bias": True},
    "granitemoe": {**_MULTIPLIERS, **_LOCAL_EXPERTS},
    "granitemoehybrid": {
        **_MULTIPLIERS,
        **_LOCAL_EXPERTS,
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "shared_intermediate_size": 24,
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
    },
    "smollm3": {
        "num_hidden_layers": 3,
        "no_rope_layers": [1, 0, 1],
        "use_sliding_window": True,
        "sliding_window": 4,
        "layer_types": [FULL, SLIDING, FULL],
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": 4},
}
MULTIMODAL = {
    "qwen3_5": {"text_config": _QWEN3_5, "vision_config": _QWEN_VIT, **_QWEN_IDS},
    "qwen3_vl": {
        "text_config": {"head_dim": 8, "rope_parameters": _MROPE},
        "vision_config": {**_QWEN_VIT, "deepstack_visual_indexes": [0]},
        **_QWEN_IDS,
    },
    "gemma3": {
        "text_config": {**_MIXED, "head_dim": 8, "query_pre_attn_scalar": 12},
        "vision_config": {**_VIT, "image_size": 16, "vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
        "boi_token_index": IMAGE_START,
        "eoi_token_index": IMAGE_END,
    },
    "gemma4": {
        "text_config": _GEMMA4,
        "vision_config": {
            **_VIT,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "pooling_kernel_size": 2,
            "position_embedding_size": 16,
        },
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "boi_token_id": IMAGE_START,
        "eoi_token_id": IMAGE_END,
        "audio_token_id": 57,
        "boa_token_id": 58,
        "eoa_token_index": 59,
    },
    "mistral3": {
        "text_config": {"model_type": "mistral", "head_dim": 8, "sliding_window": None},
        "vision_config": {**_VIT, "model_type": "pixtral", "image_size": 16},
        "image_token_index": IMAGE,
        "tie_word_embeddings": False,
    },
    "idefics3": {
        "text_config": {"model_type": "llama"},
        "vision_config": {**_VIT, "image_size": 16},
        "image_token_id": IMAGE,
        "pad_token_id": SHAPE["pad_token_id"],
    },
}
CONFIGS = TEXT | MULTIMODAL


def config(name, **changes):
    """A change goes to the text decoder, unless the family's entry has that key at its top level."""
    changes = {key: list(value) if isinstance(value, tuple) else value for key, value in changes.items()}
    given = copy.deepcopy(CONFIGS[name])
    if name in TEXT:
        return AutoConfig.for_model(name, **SHAPE | given | changes)
    outer = {key: changes.pop(key) for key in list(changes) if key in given}
    if "tie_word_embeddings" in changes:
        outer["tie_word_embeddings"] = changes["tie_word_embeddings"]
    return AutoConfig.for_model(name, **given | outer | {"text_config": SHAPE | given["text_config"] | changes})


def build(name, seed=0, **changes):
    torch.manual_seed(seed)
    settings = config(name, **changes)
    model = network_class(settings)._from_config(settings, attn_implementation="eager")
    for tensor in model.state_dict().values():
        # Norms, biases and routers start out as constants, which would hide mistakes.
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor += 0.2 * torch.randn_like(tensor)
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):  # the state would otherwise fade within a token or two, and a leak with it
            parameter.data.uniform_(-3, -1)
    return model.eval()


def save(folder, name, seed=0, more_words=(), **changes):
    build(name, seed, **changes).save_pretrained(folder)
    if name == "gemma3":  # published when the tower had one more level, which transformers drops as it loads
        tensors = load_file(folder / "model.safetensors")
        older = {re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", key): key for key in tensors}
        save_file({new: tensors[key] for new, key in older.items()}, folder / "model.safetensors", {"format": "pt"})
    save_tokenizer(folder, more_words)
    return folder
