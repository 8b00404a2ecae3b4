"""How large a KV pool may be. Only arithmetic, on a model that needs no weights.

`spare` is the memory that the worker may still take. On the CPU that is an allowance for the pool alone. On an
accelerator all else that the engine will need comes out of it too.
"""

import logging
import math

from transformers import PreTrainedModel

from tailrace.config.settings import Settings
from tailrace.engine.builtin.gathered import GATHER_TOKENS

log = logging.getLogger(__name__)

_USABLE = 0.9  # the rest goes to the allocator's gaps, the kernels' workspaces and captured graphs
_BLOCK_TOKENS = 128  # the largest block in which any of vLLM's platforms hands out KV memory


def builtin_kv_tokens(model: PreTrainedModel, settings: Settings, group_size: int, spare: int, on_cpu: bool) -> int:
    """The model is on its device already, with only the parameters that are trained asking for gradients."""
    rollout, prompt_tokens = settings.rollout, settings.data.max_prompt_tokens
    if not on_cpu:
        second_copy = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
        spare = int(_USABLE * spare) - second_copy - _step_bytes(model, settings) - _attention_bytes(model, settings)
    prompts = math.ceil(rollout.max_running / group_size) + 1
    useful = prompts * prompt_tokens + rollout.max_running * rollout.max_response_tokens
    affordable = spare // _token_bytes(model, model.config.num_key_value_heads)
    return rollout.kv_tokens or max(context_tokens(settings), _within(useful, affordable, settings))


def vllm_kv_bytes(model: PreTrainedModel, settings: Settings, spare: int, on_cpu: bool) -> int:
    """For each of the engine's devices, which hold nothing yet."""
    rollout, ranks = settings.rollout, settings.rollout.tensor_parallel
    if not on_cpu:
        weights = sum(parameter.nbytes for parameter in model.parameters())
        layers = [sum(parameter.nbytes for parameter in layer.parameters()) for layer in model.model.layers]
        update = 2 * max(model.lm_head.weight.nbytes, *layers)  # each layer is built anew beside the old one
        spare = int(_USABLE * spare) - (weights + update) // ranks - _step_bytes(model, settings)
    token_bytes = _token_bytes(model, max(1, model.config.num_key_value_heads // ranks))
    longest = context_tokens(settings) + _BLOCK_TOKENS
    tokens = rollout.kv_tokens or _within(rollout.max_running * longest, spare // token_bytes, settings)
    return (max(tokens, longest) + _BLOCK_TOKENS) * token_bytes  # it keeps one block empty


def context_tokens(settings: Settings) -> int:
    return settings.data.max_prompt_tokens + settings.rollout.max_response_tokens


def _within(useful: int, affordable: int, settings: Settings) -> int:
    group = settings.data.max_prompt_tokens + settings.rollout.group_size * settings.rollout.max_response_tokens
    if affordable < min(useful, group):
        log.warning(
            "an engine has memory for %d tokens of keys and values, and one group may need %d, so it will be slow or "
            "run out. Give it more devices, or a higher `devices` so that it shares none, or set rollout.kv_tokens",
            *(max(0, affordable), group),
        )
    return min(useful, affordable)


def _token_bytes(model: PreTrainedModel, kv_heads: int) -> int:
    """At most: windowed layers may need less."""
    return len(model.model.layers) * 2 * kv_heads * model.model.layers[0].self_attn.head_dim * model.dtype.itemsize


def _step_bytes(model: PreTrainedModel, settings: Settings) -> int:
    """One layer's activations, and the sampler's copies of the logits, all counted as float32."""
    config, rollout = model.config, settings.rollout
    experts = getattr(config, "num_experts_per_tok", 0)
    inner = max(config.intermediate_size, experts * (getattr(config, "moe_intermediate_size", 0) + config.hidden_size))
    activations = (rollout.prefill_tokens + rollout.max_running) * (8 * config.hidden_size + 4 * inner)
    rows = rollout.max_running + max(rollout.group_size, settings.eval.group_size)
    return 4 * (activations + 8 * rows * config.vocab_size)


def _attention_bytes(model: PreTrainedModel, settings: Settings) -> int:
    """The built-in engine's gathered keys and values, and a chunk's scores where no fused kernel takes its mask."""
    config, context = model.config, context_tokens(settings)
    gathered = max(GATHER_TOKENS, context) * 2 * config.num_key_value_heads * model.model.layers[0].self_attn.head_dim
    scores = min(settings.rollout.prefill_tokens, context) * context * config.num_attention_heads
    return 4 * 2 * (gathered + scores)
