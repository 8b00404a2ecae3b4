"""Loading a transformers model, and running it on a flat row of tokens."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from tailrace.device import is_cpu
from tailrace.errors import InputError
from tailrace.kernels import cpu
from tailrace.model.attention import IMPLEMENTATION, Layout
from tailrace.model.fast import compiled, layers
from tailrace.model.tensors import Reader


def load_model(folder: Path, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    """The model stays in evaluation mode: dropout would make the trainer disagree with the sampler."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation=IMPLEMENTATION, use_safetensors=True, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"model.path: {folder} lacks {len(missing)} of its weights, such as {missing[0]}")
    if is_cpu(device):
        for parameter in model.parameters():  # or it may be a view of the file, and change when that is overwritten
            parameter.data = parameter.data.clone()
    use_fast_layers(model, device)
    return model.to(device)


def meta_model(folder: Path) -> PreTrainedModel:
    """The model's structure, with no weights."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


def empty_model(folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    """With its buffers, and with parameters that have no memory yet."""

    def hollow(_: nn.Module, __: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.detach().to("meta"))

    config = AutoConfig.from_pretrained(folder)
    config.tie_word_embeddings = config.tie_word_embeddings and not Reader(folder).has_own_head()
    with register_module_parameter_registration_hook(hollow):  # type: ignore[arg-type]
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=IMPLEMENTATION)
    return model.eval()


def use_fast_layers(model: PreTrainedModel, device: torch.device) -> None:
    """The compiled ones where they serve, and otherwise those that are written in torch."""
    config, windows, on_cpu = model.config, layer_windows(model), cpu.supports(device)
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    for name, module in list(model.named_modules()):
        kind = type(module).__name__
        if kind.endswith("RMSNorm"):
            model.set_submodule(name, (compiled if on_cpu else layers).RMSNorm(module))
        elif kind.endswith("MLP"):
            known = on_cpu and activation in cpu.ACTIVATIONS
            model.set_submodule(name, compiled.GatedMLP(module, activation) if known else layers.GatedMLP(module))
        elif kind.endswith("Attention") and on_cpu:
            model.set_submodule(name, compiled.Attention(module, windows[module.layer_idx]))
        elif kind == "Linear" and on_cpu:
            model.set_submodule(name, compiled.Linear(module))


def hidden_states(model: PreTrainedModel, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    """tokens, positions: [T] -> [T, hidden]. The layout alone says which token sees which."""
    outputs = model.model(input_ids=tokens[None], position_ids=positions[None], use_cache=False, layout=layout)
    return outputs.last_hidden_state[0]


def layer_windows(model: PreTrainedModel) -> list[int | None]:
    """Each layer's sliding window. Mistral keeps it in the configuration, and Llama never has one."""
    shared = model.config.sliding_window if model.config.model_type == "mistral" else None
    return [getattr(layer.self_attn, "sliding_window", shared) for layer in model.model.layers]
