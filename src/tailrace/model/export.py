"""The trained model, as a copy of its source's folder in which only what training changed is different.

Nothing here is saved through transformers. It would write its own version's dialect, which other versions and other
tools misread without an error.
"""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedTokenizerBase

from tailrace.model.files import load_tokenizer, stop_tokens
from tailrace.model.tensors import HEAD, write_weights

_NAMED_TEMPLATES = "additional_chat_templates"
_CARRIED = (
    *("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py", "tokenizer*"),
    *("licen[cs]e*", "notice*", "copying*", "use_policy*"),
)
_LEFT = (
    *(".*", "adapter_*", "*.index.json", "params.json"),  # the last two describe weights in other files
    *("tailrace.json", "trainer_state.json", "*_results.json"),  # these tell of the source's own training
)


def write_model(
    shapes: Mapping[str, torch.Size],
    value: Callable[[str], Tensor],
    source: Path,
    target: Path,
    template_options: Mapping[str, Any],
) -> None:
    """Writes the parameters in float32, asking for each value once and in order, and then the rest of `source`."""
    write_weights(shapes, value, source, target)
    _carry_files(source, target)
    _describe_weights(source, target, tied=HEAD not in shapes)
    tokenizer = load_tokenizer(source)
    if template := template_options.get("chat_template"):
        _set_chat_template(target, tokenizer, template)
    _set_stop_tokens(target, stop_tokens(source, tokenizer, template_options))


def _carry_files(source: Path, target: Path) -> None:
    for file in [*source.iterdir(), *source.glob(f"{_NAMED_TEMPLATES}/*.jinja")]:
        name = Path(file.name.lower())
        if file.is_file() and any(map(name.match, _CARRIED)) and not any(map(name.match, _LEFT)):
            copy = target / file.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)


def _describe_weights(source: Path, target: Path, tied: bool) -> None:
    config = AutoConfig.from_pretrained(source)
    changes: dict[str, Any] = {"dtype": "float32", "torch_dtype": "float32"}
    if config.tie_word_embeddings != tied:  # the source has a head of its own, and says otherwise
        changes["tie_word_embeddings"] = tied
    if "rope_parameters" in (stored := _read(source / "config.json")):
        changes |= _rope_for_transformers_4(config, stored)
    _update(target / "config.json", changes)


def _rope_for_transformers_4(config: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys without which version 4, ignoring `rope_parameters`, would silently use its defaults."""
    rope = config.rope_parameters
    if config.model_type == "gemma3_text":
        rope, local = rope["full_attention"], rope["sliding_attention"]
        keys = {"rope_theta": rope["rope_theta"], "rope_local_base_freq": local["rope_theta"]}
        defaults = {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
    else:
        keys, defaults = {"rope_theta": rope["rope_theta"]}, {"rope_theta": 1e4}
    if rope["rope_type"] != "default":
        return keys | {"rope_scaling": {key: value for key, value in rope.items() if key != "rope_theta"}}
    return {} if keys == {key: stored.get(key, default) for key, default in defaults.items()} else keys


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
    """Leaves the file's bytes alone if it says so already."""
    old = _read(file)
    if (new := {**old, **changes}) != old:
        file.write_text(json.dumps(new, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
