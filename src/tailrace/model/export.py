"""The trained model, as a copy of its source's folder in which only what training changed is different.

Nothing here is saved through transformers. It would write its own version's dialect, which other versions and other
tools misread without an error.
"""

import copy
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from tailrace.model.definition import read_config
from tailrace.model.files import load_tokenizer, stop_tokens
from tailrace.model.tensors import Reader, write_weights

_NAMED_TEMPLATES = "additional_chat_templates"
_GEMMA_3 = ("gemma3_text", "gemma3n_text")
_CARRIED = (
    *("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py", "tokenizer*"),
    *("licen[cs]e*", "notice*", "copying*", "use_policy*"),
)
_LEFT = (
    *(".*", "adapter_*", "*.index.json", "params.json"),  # the last two describe weights in other files
    "*quant*_config.json",
    *("tailrace.json", "trainer_state.json", "*_results.json"),  # these tell of the source's own training
)


def write_model(
    shapes: Mapping[str, torch.Size],
    value: Callable[[str], Tensor],
    source: Path,
    target: Path,
    template_options: Mapping[str, Any],
    dtype: torch.dtype = torch.float32,
) -> None:
    """Writes the parameters in `dtype`, asking for each value once and in order, and then the rest of `source`."""
    write_weights(shapes, value, source, target, dtype)
    write_description(source, target, dtype)
    tokenizer = load_tokenizer(source)
    if template := template_options.get("chat_template"):
        _set_chat_template(target, tokenizer, template)
    _set_stop_tokens(target, stop_tokens(source, tokenizer, template_options))


def write_description(source: Path, target: Path, dtype: torch.dtype) -> None:
    """Copy all but the weights, with a config.json that describes them as unquantised and in `dtype`."""
    _carry_files(source, target)
    _describe_weights(source, target, str(dtype).removeprefix("torch."))


def _carry_files(source: Path, target: Path) -> None:
    for file in [*source.iterdir(), *source.glob(f"{_NAMED_TEMPLATES}/*.jinja")]:
        name = Path(file.name.lower())
        if file.is_file() and any(map(name.match, _CARRIED)) and not any(map(name.match, _LEFT)):
            carried = target / file.relative_to(source)
            carried.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, carried)


def _describe_weights(source: Path, target: Path, dtype: str) -> None:
    config, written = read_config(source), _read(source / "config.json")
    untie = Reader(source).has_own_head()  # the source has a head of its own, and says otherwise
    _describe_part(config, written, untie, dtype)
    written |= {"dtype": dtype, "torch_dtype": dtype}
    text = config.get_text_config(decoder=True)
    of_text = written if text is config else written.get("text_config") or {}
    if "rope_parameters" in of_text:
        keys = _rope_for_transformers_4(text, of_text)
        # Version 5 reads those keys too, and for some models takes them to mean something else.
        if keys and _rope_read_from(type(text), of_text | keys) == text.rope_parameters:
            of_text |= keys
    _write(target / "config.json", written)


def _describe_part(config: PretrainedConfig, written: dict[str, Any], untie: bool, dtype: str) -> None:
    """Edit `written`, and what is nested in it for a multimodal model's decoder and towers."""
    written.pop("quantization_config", None)
    written |= {key: dtype for key in ("dtype", "torch_dtype") if key in written}
    if untie and getattr(config, "tie_word_embeddings", False):
        written["tie_word_embeddings"] = False
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if isinstance(part, PretrainedConfig) and isinstance(written.get(name), dict):
            _describe_part(part, written[name], untie, dtype)


def _rope_for_transformers_4(config: PretrainedConfig, written: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys without which version 4, ignoring `rope_parameters`, would silently use its defaults."""
    rope = getattr(config, "rope_parameters", None) or {}
    local = rope.get("sliding_attention") or {}
    if config.model_type in (*_GEMMA_3, "olmo3"):  # others that have RoPE by the kind of layer are too new for it
        rope = rope.get("full_attention") or rope
    if "rope_theta" not in rope:
        return {}
    keys = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    defaults = {"rope_theta": getattr(config, "default_theta", None)}
    if config.model_type in _GEMMA_3:
        keys["rope_local_base_freq"] = local["rope_theta"]
        defaults = {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
    if rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
        return keys | {"rope_scaling": {key: value for key, value in rope.items() if key not in keys}}
    return {} if keys == {key: written.get(key, defaults.get(key)) for key in keys} else keys


def _rope_read_from(kind: type[PretrainedConfig], written: dict[str, Any]) -> object:
    try:
        return kind.from_dict(copy.deepcopy(written)).rope_parameters
    except Exception:  # each configuration has its own ways of rejecting a key
        return None


def _set_chat_template(target: Path, tokenizer: PreTrainedTokenizerBase, given: str) -> None:
    """Makes it the only template, since training used it with and without tools. It may be given by its name."""
    template = tokenizer.get_chat_template(given)
    if template == tokenizer.chat_template:
        return
    if (target / _NAMED_TEMPLATES).exists():
        shutil.rmtree(target / _NAMED_TEMPLATES)
    (target / "chat_template.jinja").write_bytes(template.encode())
    _update(target / "tokenizer_config.json", {"chat_template": template})
    for file in (target / "chat_template.json", target / "processor_config.json"):
        if "chat_template" in _read(file):
            _update(file, {"chat_template": template})


def _set_stop_tokens(target: Path, trained: frozenset[int]) -> None:
    """Generation reads generation_config.json if there is one, and some tools read only config.json."""
    config, generation = target / "config.json", target / "generation_config.json"
    if generation.exists():
        unlisted = trained - set(_eos_ids(generation))
        _add_eos_ids(generation, unlisted)
        _add_eos_ids(config, unlisted)
    else:
        _add_eos_ids(config, trained)


def _add_eos_ids(file: Path, ids: frozenset[int]) -> None:
    listed = _eos_ids(file)
    if missing := sorted(ids - set(listed)):
        _update(file, {"eos_token_id": listed + missing})


def _eos_ids(file: Path) -> list[int]:
    ids = _read(file).get("eos_token_id")
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}


def _update(file: Path, changes: Mapping[str, Any]) -> None:
    _write(file, {**_read(file), **changes})


def _write(file: Path, contents: Mapping[str, Any]) -> None:
    """Leaves the file's bytes alone if it says so already."""
    if contents != _read(file):
        file.write_text(json.dumps(contents, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
