"""A model's configuration, and the class that defines it.

A type that transformers has is always built by transformers' own class. Only for another type is the code in the
model's folder run, and `fetch_model` lets such a folder through only with `model.trust_remote_code`.
"""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from tailrace.errors import InputError

_REMOTE_CLASSES = ("AutoModelForImageTextToText", "AutoModelForCausalLM")


def needs_remote_code(written: dict[str, Any]) -> bool:
    """Tell from the contents of a config.json whether only the model's own Python files define it."""
    return written.get("model_type") not in CONFIG_MAPPING_NAMES and "AutoConfig" in (written.get("auto_map") or {})


def read_config(folder: Path) -> PretrainedConfig:
    """Read the configuration of the model as it is trained, which is never quantised."""
    written = json.loads((folder / "config.json").read_bytes())
    remote = needs_remote_code(written)
    if not remote and written.get("model_type") not in CONFIG_MAPPING:
        raise InputError(
            f"model.path: {folder} has the model_type {written.get('model_type')!r}, which the installed "
            "transformers does not know. A newer version may."
        )
    config = AutoConfig.from_pretrained(folder, trust_remote_code=remote)
    for part in with_parts(config):
        vars(part).pop("quantization_config", None)
        # A file can name a kernel on the hub here, which transformers would download and run.
        part._attn_implementation = part._experts_implementation = None
    return config


def network_class(config: PretrainedConfig) -> type[PreTrainedModel]:
    """Choose the class whose parameters cover the checkpoint as it is published, with any vision tower."""
    kind, where = type(config), f"model.path: {config.name_or_path or 'this'}"
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{where} is an encoder-decoder ({config.model_type}), not a causal language model")
    if not kind.__module__.startswith("transformers."):
        classes = getattr(config, "auto_map", None) or {}
        for name in _REMOTE_CLASSES:
            if name in classes:
                found = get_class_from_dynamic_module(classes[name], config.name_or_path)
                return add_generation_mixin_to_remote_model(found)
    for mapping in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
        if kind in mapping:
            return mapping[kind]
    raise InputError(
        f"{where} is a {config.model_type} model, which is neither a causal language model nor an image-text model"
    )


def build_network(config: PretrainedConfig, attention: str, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """Build the network with random weights on the default device, from a copy of the configuration."""
    kind, own = network_class(config), with_attention(config, attention)
    for part in with_parts(own):
        part.dtype = dtype
    network = kind._from_config(own, dtype=dtype)
    cast_parameters(network, dtype)
    return network.eval()


def meta_network(folder: Path) -> PreTrainedModel:
    """Build the network's structure, with no weights, from config.json alone."""
    config = read_config(folder)
    with torch.device("meta"):
        return build_network(config, "eager")


def with_attention(config: PretrainedConfig, attention: str) -> PretrainedConfig:
    """Copy what the network's class takes of a configuration. Its text decoder gets `attention`, and no tower does."""
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True)
    text._attn_implementation = attention
    return text if network_class(config).config_class is type(text) else config


def cast_parameters(network: PreTrainedModel, dtype: torch.dtype) -> None:
    """Cast even those that the model keeps in float32: weight sync needs the trainer and the engine to be alike."""
    for parameter in network.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


def with_parts(config: PretrainedConfig) -> list[PretrainedConfig]:
    """List a configuration and all that are nested in it."""
    parts = [getattr(config, name, None) for name in config.sub_configs]
    return [config, *(each for part in parts if isinstance(part, PretrainedConfig) for each in with_parts(part))]
