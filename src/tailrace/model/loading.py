"""Making the transformers network of a folder: with its weights, with only its buffers, or with neither."""

import re
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PretrainedConfig, PreTrainedModel

from tailrace.errors import InputError
from tailrace.model.definition import (
    build_network,
    cast_parameters,
    meta_network,
    network_class,
    read_config,
    with_attention,
    with_parts,
)
from tailrace.model.stored import read_quantization
from tailrace.model.tensors import Reader

__all__ = ["build_network", "empty_network", "load_network", "meta_network", "network_class", "read_config"]


def load_network(folder: Path, dtype: torch.dtype, attention: str) -> PreTrainedModel:
    """Load on the CPU, in evaluation mode: dropout would make the trainer disagree with the sampler."""
    reader = Reader(folder)
    reader.check()
    if read_quantization(folder):
        network = _with_buffers(folder, reader, dtype, attention)
        for name, parameter in network.named_parameters():
            value = reader.fill(name, torch.empty(parameter.shape, dtype=parameter.dtype))
            torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
        return network
    config = _config_of_weights(folder, reader)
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


def empty_network(folder: Path, dtype: torch.dtype, attention: str) -> PreTrainedModel:
    """Build the network with its buffers, stored ones included, and with parameters that have no memory yet."""
    return _with_buffers(folder, Reader(folder), dtype, attention)


def hollow_network(config: PretrainedConfig, attention: str, dtype: torch.dtype) -> PreTrainedModel:
    """Build the network with the buffers that it computes, and with parameters that have no memory yet."""

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return build_network(config, attention, dtype)


def _with_buffers(folder: Path, reader: Reader, dtype: torch.dtype, attention: str) -> PreTrainedModel:
    network = hollow_network(_config_of_weights(folder, reader), attention, dtype)
    persistent = network.state_dict().keys()
    for name, buffer in network.named_buffers():
        optional = any(re.search(pattern, name) for pattern in network._keys_to_ignore_on_load_missing or ())
        if name in persistent and (reader.has(name) or not optional):
            if any(re.search(pattern, name) for pattern in network._keep_in_fp32_modules_strict or ()):
                buffer.data = buffer.data.float()  # as from_pretrained has it
            reader.fill(name, buffer)
    return network


def _config_of_weights(folder: Path, reader: Reader) -> PretrainedConfig:
    """Decided from the stored values, so that a head is tied or not whatever dtype the network is loaded in."""
    config = read_config(folder)
    for part in with_parts(config):
        if reader.has_own_head() and getattr(part, "tie_word_embeddings", False):
            part.tie_word_embeddings = False
    return config
