"""A miniature of a model, for the parity check: its own classes and settings, but small and with random weights.

It has one layer of each kind, few heads, and narrow MLPs. Every length in it is short, such as a window or a chunk, so
a few dozen tokens meet what the model itself would show only after thousands. A length is found by what it does and
not by its name: it is any large number in the configuration that shapes no weight.
"""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from tailrace.model import anatomy
from tailrace.model.anatomy import Unsupported
from tailrace.model.loading import build_network, hollow_network

VOCABULARY = 256
ORDINARY_TOKENS = range(3, 200)  # special tokens with higher ids are given those after these
SHORT = 8
_MOST_PARAMETERS = 1_500_000_000
_LIMITS = {  # for the settings that these patterns match
    r".*vocab_size.*": VOCABULARY,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_inner|dff).*": 64,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 32,
}
_TOKEN = re.compile(r".*token_(id|ids|index)")
_DEPTH = re.compile(r"num_hidden_layers|num_layers|n_layers?|decoder_layers|depth")
_LAYER_NUMBER = re.compile(r".*(idx|index|_id|layer_number|depth)")

_Settings = dict[str, Any]


@dataclass(frozen=True)
class Miniature:
    config: Any
    special_tokens: dict[int, int]
    """The ids that it has for the model's special tokens."""
    still_long: list[str]
    """The lengths that could not be shortened, so that the check does not meet their effects."""

    def build(self, attention: str) -> PreTrainedModel:
        """Return it with the same weights each time. They are large enough for every layer to show in the logits."""
        network = hollow_network(self.config, attention, torch.float32)
        generator = torch.Generator().manual_seed(0)
        for name, parameter in network.named_parameters():
            value = torch.empty(parameter.shape).uniform_(-1, 1, generator=generator)
            if parameter.ndim > 1:
                value *= (3 / parameter.shape[-1]) ** 0.5
            else:
                value = 0.3 * value + (0.0 if "bias" in name else 0.7)
            torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
        return network.eval()


def shrink(config: Any) -> Miniature:
    """Each way of shrinking is a guess at what settings mean, so it is kept only if transformers runs the result."""
    kind = type(config)
    settings = _with_few_layers(kind, config.to_dict())
    failure: Exception = Unsupported("no miniature of it is small enough to check")
    for edits in ([_fewer_heads, _narrower], [_narrower], []):
        narrow, special = copy.deepcopy(settings), dict[int, int]()
        for edit in edits:
            special |= edit(narrow) or {}
        try:
            if sum(shape.numel() for shape in _shapes(kind, narrow).values()) <= _MOST_PARAMETERS:
                short, still_long = _with_short_lengths(kind, narrow)
                return Miniature(_config(kind, short), special, still_long)
        except Exception as error:
            failure = error
    raise failure


def _config(kind: Any, settings: _Settings) -> Any:
    return kind.from_dict(copy.deepcopy(settings))


def _text(settings: _Settings) -> _Settings:
    return settings.get("text_config") or settings


def _meta(kind: Any, settings: _Settings) -> PreTrainedModel:
    with torch.device("meta"):
        return build_network(_config(kind, settings), "eager")


def _shapes(kind: Any, settings: _Settings) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in _meta(kind, settings).named_parameters()}


def _entries(settings: _Settings) -> Iterator[tuple[_Settings, str]]:
    """Yield every key, however deep, with the mapping that has it."""
    for key, value in list(settings.items()):
        if isinstance(value, dict):
            yield from _entries(value)
        elif isinstance(key, str):
            yield settings, key


def _changed(value: Any, change: Callable[[int], int]) -> Any:
    """Apply a change to a whole number, or to each in a list."""
    if isinstance(value, list | tuple):
        return [_changed(each, change) for each in value]
    return change(value) if type(value) is int else value


# Depth


def _with_few_layers(kind: Any, settings: _Settings) -> _Settings:
    """Keep the first layer of each kind, or failing that all the layers up to the last of those, or else all."""
    kinds = _layer_kinds(kind, settings)
    firsts = sorted({kinds.index(each) for each in kinds} | set(range(min(2, len(kinds)))))
    for kept in (firsts, list(range(max(firsts, default=0) + 1))):
        shallow = copy.deepcopy(settings)
        _keep_layers(_text(shallow), kept, len(kinds))
        for key, tower in shallow.items():
            if (
                key.endswith("_config")
                and key != "text_config"
                and isinstance(tower, dict)
                and "text_config" in shallow
            ):
                _keep_one_layer(tower)
        with suppress(Exception):
            if set(_layer_kinds(kind, shallow)) == set(kinds):
                return shallow
    return settings


def _layer_kinds(kind: Any, settings: _Settings) -> list[str]:
    """Describe each layer by its modules, their attributes and what the configuration lists for it."""
    network = _meta(kind, settings)
    layers = anatomy.decoder_layers(network)
    config = anatomy.text_config(network.config).to_dict()
    listed = [value for value in config.values() if isinstance(value, list) and len(value) == len(layers)]
    listed = [value for value in listed if all(isinstance(each, str) for each in value)]

    def attributes(module: nn.Module) -> list[tuple[str, Any]]:
        simple = [(key, value) for key, value in vars(module).items() if isinstance(value, int | str | None)]
        return [(key, value) for key, value in simple if not _LAYER_NUMBER.fullmatch(key)]

    return [
        repr([[(type(each), attributes(each)) for each in layer.modules()], [each[number] for each in listed]])
        for number, layer in enumerate(layers)
    ]


def _keep_layers(settings: _Settings, kept: list[int], depth: int) -> None:
    for key, value in settings.items():
        if _DEPTH.fullmatch(key) and value == depth:
            settings[key] = len(kept)
        elif isinstance(value, list) and len(value) == depth and not _TOKEN.fullmatch(key):
            settings[key] = [value[number] for number in kept]
        elif isinstance(value, list) and re.search("layer|idx", key) and all(type(each) is int for each in value):
            settings[key] = [kept.index(number) for number in value if number in kept]
        elif key == "per_layer_config" and value:
            settings[key] = {kept.index(int(number)): own for number, own in value.items() if int(number) in kept}
        elif key == "num_kv_shared_layers" and value:  # the last so many
            settings[key] = sum(number >= depth - value for number in kept)
        elif re.fullmatch("first_k_dense_replace|num_dense_layers|max_window_layers", key) and value:  # the first
            settings[key] = sum(number < value for number in kept)


def _keep_one_layer(tower: _Settings) -> None:
    depth = next((value for key, value in tower.items() if _DEPTH.fullmatch(key)), None)
    if depth:
        _keep_layers(tower, [0], depth)
    if tower.get("deepstack_visual_indexes"):
        tower["deepstack_visual_indexes"] = [0]


# Width


def _fewer_heads(settings: _Settings) -> None:
    """Each head keeps its size, on which rotary positions depend."""
    text = _text(settings)
    heads, width = text.get("num_attention_heads"), text.get("hidden_size")
    if type(heads) is not int or type(width) is not int or heads <= 4 or width <= 256:
        return
    kv_heads = text.get("num_key_value_heads")
    text["num_attention_heads"] = 4
    if type(kv_heads) is int:
        text["num_key_value_heads"] = 4 if kv_heads == heads else min(kv_heads, 2)
    for holder, key in _entries(settings):
        if holder[key] == width and key == ("hidden_size" if holder is text else "out_hidden_size"):
            holder[key] = 256 if text.get("head_dim") else width // heads * 4
        elif re.fullmatch("linear_num_(key|value)_heads", key):
            holder[key] = max(1, holder[key] // 8)
    if type(mamba_heads := text.get("mamba_n_heads")) is int:  # together they are a multiple of the width
        text["mamba_n_heads"] = mamba_heads * text["hidden_size"] // width


def _narrower(settings: _Settings) -> dict[int, int]:
    """Return the new ids of the special tokens that no longer fit the vocabulary."""
    special: dict[int, int] = {}

    def renumbered(token: int) -> int:
        return token if token < ORDINARY_TOKENS.stop else special.setdefault(token, ORDINARY_TOKENS.stop + len(special))

    is_large = _text(settings).get("vocab_size", 0) > VOCABULARY
    for holder, key in _entries(settings):
        if _TOKEN.fullmatch(key) and is_large:
            holder[key] = _changed(holder[key], renumbered)
        for pattern, limit in _LIMITS.items():
            if re.fullmatch(pattern, key):
                holder[key] = _changed(holder[key], lambda size, limit=limit: min(size, limit))  # type: ignore[misc]
    return special


# Lengths


def _with_short_lengths(kind: Any, settings: _Settings) -> tuple[_Settings, list[str]]:
    """Raises whatever transformers does, if it cannot run these settings even as they are."""
    shapes = _shapes(kind, settings)
    sizes = {size for shape in shapes.values() for size in shape}

    def shortened(numbers: list[int]) -> _Settings:
        short = copy.deepcopy(settings)
        for number, (holder, key) in enumerate(_entries(_text(short))):
            if number in numbers:
                holder[key] = _changed(holder[key], lambda length: SHORT if length > 2 * SHORT else length)
        return short

    lengths = {}
    for number, (holder, key) in enumerate(_entries(_text(settings))):
        if _may_be_length(holder, key):
            with suppress(Exception):  # a length that the model cannot be built without is like a shape
                if _shapes(kind, shortened([number])) == shapes:
                    lengths[number] = key if holder[key] not in list(sizes) else None
    with suppress(Exception):
        return _tried(kind, shortened(list(lengths))), []
    _tried(kind, settings)
    kept: list[int] = []
    for number in lengths:
        with suppress(Exception):
            _tried(kind, shortened([*kept, number]))
            kept.append(number)
    return shortened(kept), [key for number, key in lengths.items() if key and number not in kept]


def _may_be_length(holder: _Settings, key: str) -> bool:
    """The context's own length is none: `tiers.py` keeps a run within it where it has an effect."""
    values = holder[key] if isinstance(holder[key], list) else [holder[key]]
    if not any(type(value) is int and value > 2 * SHORT for value in values) or _TOKEN.fullmatch(key):
        return False
    if key == "original_max_position_embeddings":
        return (holder.get("rope_parameters") or holder).get("rope_type") != "longrope"
    return not re.fullmatch(r"max_position_embeddings|n_positions|max_seq_len|.*(theta|section|_dim|_heads?)", key)


@torch.no_grad()
def _tried(kind: Any, settings: _Settings) -> _Settings:
    network = Miniature(_config(kind, settings), {}, []).build("eager")
    network(input_ids=torch.arange(3, 3 * SHORT)[None], use_cache=False)
    return settings
