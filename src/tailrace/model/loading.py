"""Making the transformers network of a folder: with its weights, with only its buffers, or with neither."""

from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from tailrace.errors import InputError
from tailrace.model.definition import build_network, cast_parameters, network_class, read_config, with_attention
from tailrace.model.tensors import Reader

__all__ = ["build_network", "empty_network", "load_network", "meta_network", "network_class", "read_config"]


def load_network(folder: Path, dtype: torch.dtype, attention: str) -> PreTrainedModel:
    """Load on the CPU, in evaluation mode: dropout would make the trainer disagree with the sampler."""
    config = read_config(folder)
    network, report = network_class(config).from_pretrained(
        folder,
        config=with_attention(config, attention),
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,  # for a custom_generate folder; the class has been chosen already
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"model.path: {folder} lacks {len(missing)} of its weights, such as {missing[0]}")
    cast_parameters(network, dtype)
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data = tensor.data.clone()  # or it may be a view of the file, and change when that is overwritten
    return network


def meta_network(folder: Path) -> PreTrainedModel:
    """Build the network's structure, with no weights, from config.json alone."""
    config = read_config(folder)
    with torch.device("meta"):
        return build_network(config, "eager")


def empty_network(folder: Path, dtype: torch.dtype, attention: str) -> PreTrainedModel:
    """Build the network with its buffers, stored ones included, and with parameters that have no memory yet."""

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    config, reader = read_config(folder), Reader(folder)
    if reader.has_own_head():
        config.tie_word_embeddings = False
    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        network = build_network(config, attention, dtype)
    stored = network.state_dict().keys()
    for name, buffer in network.named_buffers():
        if name in stored:
            reader.fill(name, buffer)
    return network
