"""A model's folder: finding it, refusing what cannot be trained, and reading its tokenizer and stop tokens."""

import glob
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import safe_open
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend

from tailrace.errors import InputError
from tailrace.model.chat import end_of_call_tokens, end_of_turn_token
from tailrace.model.definition import needs_remote_code, network_class, read_config
from tailrace.model.stored import INDEX, WEIGHTS, read_quantization, weight_files
from tailrace.model.tensors import Reader

_TERMS = ("license", "licence", "copying", "notice", "use_policy")
_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
# A pattern's * matches a slash too. These are all folders but additional_chat_templates, as the hub has no negation.
_OTHER_FOLDERS = ["[!a]*/*", "a[!d]*/*", "ad[!d]*/*"]
_FURTHER_FILES = [  # that an export carries over
    "tokenizer*",
    "*.tiktoken",
    "*.py",
    *(f"{case(name)}*" for name in _TERMS for case in (str.upper, str.lower, str.title)),
]


def on_hub(path: str) -> bool:
    return not Path(path).expanduser().exists()


def fetch_model(
    path: str,
    revision: str | None = None,
    *,
    trust_remote_code: bool = False,
    accept: Callable[[Path], object] | None = None,
    weights: bool = True,
) -> Path:
    """Find or download a model, check it, and return its folder.

    Weights are downloaded only once the configuration has been accepted. `accept` is given the folder at that point,
    with all of its small files, and refuses the model by raising. Without `weights` it goes no further.
    """
    folder = Path(path).expanduser()
    if on_hub(path):
        with _refusing(path, "is not a folder, and the Hugging Face hub does not serve it"):
            folder = Path(hf_hub_download(path, "config.json", revision=revision)).parent
    _check_no_adapter(path, folder)
    with _refusing(path, "has no readable config.json"):
        written = {**json.loads((folder / "config.json").read_bytes())}
        remote = needs_remote_code(written)
    if remote and not trust_remote_code:
        raise InputError(
            f"model.path: {path} is a {written.get('model_type')} model, which only its own Python files define. "
            "Read them, and set model.trust_remote_code=true to let them run."
        )
    if on_hub(path):
        with _refusing(path, "could not be downloaded"):
            folder = download(path, revision)
        _check_no_adapter(path, folder)
    with _refusing(path, "has code that cannot be loaded" if remote else "has no readable config.json"):
        _check_config(path, folder, written)
    if accept:
        accept(folder.resolve())
    if not weights:
        return folder.resolve()
    folder = fetch_weights(path, revision, folder)
    with _refusing(path, "cannot be built from its config.json"):
        Reader(folder).check()
    return folder.resolve()


def fetch_weights(path: str, revision: str | None, folder: Path) -> Path:
    """Add the weights to the folder that has a model's small files, check that each is whole, and return the folder."""
    if on_hub(path):
        with _refusing(path, "could not be downloaded"):
            folder = download(path, revision, _weight_patterns(folder))
    if not ((folder / WEIGHTS).exists() or (folder / INDEX).exists()):
        raise InputError(f"model.path: {path} has no {WEIGHTS} and no {INDEX}; pickled (.bin) weights are not read")
    with _refusing(path, f"has a damaged {INDEX}"):
        shards = weight_files(folder)
    for shard in shards:
        with _refusing(path, f"has a missing or damaged {shard.name}"):
            safe_open(shard, "pt")
    return folder


def download(name: str, revision: str | None, weights: Sequence[str] = ()) -> Path:
    """Download a model's small files, and the weights that match these patterns."""
    snapshot = partial(snapshot_download, name, revision=revision)
    needed = [*_FILES, *weights]
    try:
        return Path(snapshot(allow_patterns=needed + _FURTHER_FILES, ignore_patterns=_OTHER_FOLDERS))
    except LocalEntryNotFoundError:  # offline, a cache that has only what it takes to load the model will do
        return Path(snapshot(allow_patterns=needed, ignore_patterns="*/*"))


def _weight_patterns(folder: Path) -> list[str]:
    """An index may also list files of other names, such as that of a drafting head."""
    listed = _settings(folder, INDEX).get("weight_map", {}).values()
    return ["model*.safetensors", *sorted({glob.escape(name) for name in listed if name.endswith(".safetensors")})]


def load_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """Load `tokenizer.json` as it is written. The class that it is labelled with would keep only its vocabulary."""
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise InputError(f"model.path: {folder} has no tokenizer files")
    with _refusing(str(folder), "has a tokenizer that cannot be loaded"):
        if (folder / "tokenizer.json").exists():
            tokenizer = TokenizersBackend.from_pretrained(folder)
            _name_bos_and_eos(tokenizer, folder)
        else:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # The first `encode` would otherwise switch these off, and no thread may be decoding meanwhile.
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _name_bos_and_eos(tokenizer: Any, folder: Path) -> None:
    """A tokenizer's files may leave these two to the defaults of its class. Chat templates use them by name."""
    config = _settings(folder)
    for name in ("bos_token", "eos_token"):
        token = config.get(f"{name}_id", (config.get("text_config") or {}).get(f"{name}_id"))
        if name not in tokenizer.init_kwargs and isinstance(token, int) and token in tokenizer.added_tokens_decoder:
            setattr(tokenizer, name, tokenizer.convert_ids_to_tokens(token))


def stop_tokens(
    folder: Path, tokenizer: PreTrainedTokenizerBase, template_options: Mapping[str, Any] | None = None
) -> frozenset[int]:
    """Find every id that ends a response. The model's three files often list different ones, and each is meant.

    So are the chat template's ends of a turn and of a call, which the files of a base model do not list.
    """
    listed: list[Any] = [tokenizer.eos_token_id, end_of_turn_token(tokenizer, template_options or {})]
    listed += end_of_call_tokens(tokenizer, template_options or {})
    given = {name: _settings(folder, name).get("eos_token_id") for name in ("config.json", "generation_config.json")}
    if all(ids is None for ids in given.values()):  # only then does transformers look in a multimodal model's decoder
        given["config.json"] = (_settings(folder).get("text_config") or {}).get("eos_token_id")
    for name, written in given.items():
        with _refusing(str(folder), f"has an eos_token_id in {name} that is not a token's number, or a list of them"):
            ids = msgspec.convert(written, int | list[int] | None, strict=False)
        listed += ids if isinstance(ids, list) else [ids]
    return frozenset(listed) - {None}


def _settings(folder: Path, name: str = "config.json") -> dict[str, Any]:
    with _refusing(str(folder), f"has a damaged {name}"):
        return {**json.loads((folder / name).read_bytes())} if (folder / name).exists() else {}


def _check_no_adapter(path: str, folder: Path) -> None:
    """transformers would apply the adapter, and nothing says whether the weights beside it have it merged already."""
    if not (folder / "adapter_config.json").exists():
        return
    merge = "merge it into its base model with peft's merge_and_unload(), and save that to a new folder"
    if not any(folder.glob("model*.safetensors")) and not on_hub(path):
        raise InputError(f"model.path: {path} is a LoRA adapter (adapter_config.json), not a whole model: {merge}")
    raise InputError(
        f"model.path: {path} has an adapter (adapter_config.json) beside its weights. If it is merged into them "
        f"already, give a copy of the folder without the adapter_* files. If not, {merge}"
    )


def _check_config(path: str, folder: Path, written: dict[str, Any]) -> None:
    config = read_config(folder)
    network_class(config)
    read_quantization(folder)
    text = config.get_text_config(decoder=True)
    stored = written if text is config else written.get("text_config") or {}
    _check_rope_theta(path, stored.get("rope_parameters") or {}, getattr(text, "rope_parameters", None) or {})


def _check_rope_theta(path: str, written: dict[str, Any], read: dict[str, Any]) -> None:
    """A `rope_scaling` that is added to a file replaces its `rope_parameters`, and the theta in them is then lost."""
    if "rope_theta" in written and "rope_type" in read and written["rope_theta"] != read.get("rope_theta"):
        raise InputError(
            f"model.path: {path} has rope_theta {written['rope_theta']:g} in the rope_parameters of its config.json, "
            f"but transformers reads {read.get('rope_theta')}: move what rope_scaling says into rope_parameters"
        )


@contextmanager
def _refusing(path: str, problem: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"model.path: {path} {problem} ({reason})") from error
