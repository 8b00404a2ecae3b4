"""Which of transformers' classes have a stand-in. A class is listed only if its code computes just what that does.

A model with none of these still runs, in the packed tier. The parity check tries every model that has some.
"""

import torch
from torch import nn
from transformers import PreTrainedModel

from tailrace.kernels import cpu
from tailrace.model import anatomy
from tailrace.model.fast import compiled, layers


def _classes(kind: str, families: str) -> frozenset[str]:
    return frozenset(family + kind for family in families.split())


_NORMS = _classes(
    "RMSNorm",
    "DeepseekV3 Glm4 Glm4Moe Glm4MoeLite GptOss Granite GraniteMoe GraniteMoeHybrid Lfm2 Lfm2Moe Llama Ministral "
    "Ministral3 Mistral Mixtral Olmo2 Olmo3 Olmoe Phi3 Qwen2 Qwen2Moe Qwen3 Qwen3Moe Qwen3VLText SmolLM3",
)
_ZERO_CENTRED_NORMS = _classes("RMSNorm", "Gemma Gemma2 Gemma3 Qwen3_5 Qwen3_5Moe Qwen3Next")
_GATED_MLPS = _classes(
    "MLP",
    "DeepseekV3 Gemma Gemma2 Gemma3 Gemma4Text Glm4Moe Glm4MoeLite Granite Llama Ministral Ministral3 Mistral Olmo "
    "Olmo2 Olmo3 Olmoe Qwen2 Qwen2Moe Qwen3 Qwen3_5 Qwen3_5Moe Qwen3Moe Qwen3Next Qwen3VLText SmolLM3",
)
_ATTENTIONS = _classes(
    "Attention", "Gemma Gemma3 Granite GraniteMoe Llama Ministral Mistral Mixtral Qwen2 Qwen2Moe Qwen3 Qwen3Moe"
)


def has_fast_layers(network: PreTrainedModel) -> bool:
    known = _NORMS | _ZERO_CENTRED_NORMS | _GATED_MLPS | _ATTENTIONS
    return any(type(module).__name__ in known for module in anatomy.decoder(network).modules())


def use_fast_layers(network: PreTrainedModel, device: torch.device) -> None:
    """Swap in the compiled stand-ins where they serve, and otherwise those that are written in torch."""
    on_cpu = cpu.supports(device)
    decoder = anatomy.decoder(network)
    for name, module in list(decoder.named_modules()):
        kind = type(module).__name__
        if kind in _NORMS or kind in _ZERO_CENTRED_NORMS:
            norm = compiled.RMSNorm if on_cpu else layers.RMSNorm
            decoder.set_submodule(name, norm(module, zero_centred=kind in _ZERO_CENTRED_NORMS))
        elif kind in _GATED_MLPS:
            activation = compiled.activation_of(module) if on_cpu else None
            mlp = compiled.GatedMLP(module, activation) if activation else layers.GatedMLP(module)
            decoder.set_submodule(name, mlp)
        elif kind in _ATTENTIONS and on_cpu:
            decoder.set_submodule(name, compiled.Attention(module))
    for name, module in list(network.named_modules()) if on_cpu else ():
        if type(module) is nn.Linear:
            network.set_submodule(name, compiled.Linear(module))
