"""A reward model: a sequence classifier with one output, which runs as transformers defines it."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification, PreTrainedModel

from tailrace.errors import InputError
from tailrace.model.chat import QUESTION, TURN, chat_text, has_template
from tailrace.model.definition import needs_remote_code, read_config
from tailrace.model.files import download, fetch_weights, load_tokenizer, on_hub

log = logging.getLogger(__name__)

Conversation = list[dict[str, Any]]

BATCH_TOKENS = 8192  # with padding
_AUTO_CLASS = "AutoModelForSequenceClassification"


@dataclass(frozen=True)
class Encoded:
    inputs: dict[str, list[int]]
    """`input_ids`, and `token_type_ids` for a model that has them."""
    truncated: bool = False

    def __len__(self) -> int:
        return len(self.inputs["input_ids"])


def fetch_classifier(
    path: str, revision: str | None = None, *, trust_remote_code: bool = False, weights: bool = True
) -> Path:
    """Find or download a reward model, check it, and return its folder. Its `weights` are downloaded last."""
    folder = Path(path).expanduser()
    if on_hub(path):
        with _refusing(path, "is not a folder, and could not be downloaded from the Hugging Face hub"):
            folder = download(path, revision)
    with _refusing(path, "has no readable config.json"):
        written = {**json.loads((folder / "config.json").read_bytes())}
        remote = _is_remote(written)
    if remote and not trust_remote_code:
        raise InputError(
            f"reward.model: {path} is defined by its own Python files. Read them, and set "
            "model.trust_remote_code=true to let them run."
        )
    if written.get("quantization_config") or (folder / "adapter_config.json").exists():
        raise InputError(f"reward.model: {path} is quantised or has an adapter: give a plain, merged model")
    with _refusing(path, "has a config.json that cannot be loaded"):
        config = read_config(folder)
    classes = written.get("architectures") or ["SequenceClassification"]
    is_classifier = type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and "SequenceClassification" in classes[0]
    if not (is_classifier or remote):
        raise InputError(f"reward.model: {path} is a {classes[0]}, not a sequence classifier")
    if config.num_labels != 1:
        raise InputError(f"reward.model: {path} has {config.num_labels} labels, and a reward model has one")
    if not weights:
        return folder.resolve()
    with _refusing(path, "cannot read a conversation"):
        Reader(folder).encode([QUESTION, TURN])
    with _refusing(path, "has weights that cannot be read"):
        return fetch_weights(path, revision, folder).resolve()


def meta_classifier(folder: Path) -> PreTrainedModel:
    """Build its structure, with no weights. `folder` has passed `fetch_classifier`."""
    remote = _is_remote(json.loads((folder / "config.json").read_bytes()))
    with _refusing(str(folder), "cannot be loaded"), torch.device("meta"):
        return AutoModelForSequenceClassification.from_config(read_config(folder), trust_remote_code=remote)


class Reader:
    """It turns a conversation into the classifier's own tokens."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer, config = load_tokenizer(folder), read_config(folder).get_text_config()
        self._has_token_types = getattr(config, "type_vocab_size", 0) > 1
        positions = getattr(config, "max_position_embeddings", None)
        self.max_tokens = int(min(filter(None, (positions, self._tokenizer.model_max_length))))

    def encode(self, conversation: Conversation) -> Encoded:
        """One that is too long loses its middle. Raises ValueError if the chat template refuses it."""
        options = {"return_token_type_ids": self._has_token_types, "return_attention_mask": False, "verbose": False}
        if has_template(self._tokenizer, {}):
            text = chat_text(self._tokenizer, conversation, {}, add_generation_prompt=False)
            inputs = self._tokenizer(text, add_special_tokens=False, **options)
        else:
            *earlier, last = (message["content"] for message in conversation)
            inputs = self._tokenizer("\n\n".join(earlier), last, **options)
        if not (length := len(inputs["input_ids"])):
            raise ValueError("it has no tokens")
        if length <= self.max_tokens:
            return Encoded(dict(inputs))
        head, tail = self.max_tokens // 2, (self.max_tokens + 1) // 2
        return Encoded({name: values[:head] + values[-tail:] for name, values in inputs.items()}, truncated=True)


class Classifier:
    """`folder` has passed `fetch_classifier`. It calls `on_layer` often while it computes."""

    def __init__(
        self, folder: Path, dtype: torch.dtype, device: torch.device, on_layer: Callable[[], None] = lambda: None
    ) -> None:
        self.reader, self._device = Reader(folder), device
        with _refusing(str(folder), "cannot be loaded"):
            network, report = AutoModelForSequenceClassification.from_pretrained(
                folder,
                config=read_config(folder),
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=_is_remote(json.loads((folder / "config.json").read_bytes())),
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"reward.model: {folder} lacks {len(missing)} of its weights, such as {missing[0]}")
        for tensor in (*network.parameters(), *network.buffers()):
            tensor.data = tensor.data.to(device, copy=True)  # or it may be a view of the file
        self._network = network.eval()
        self._configs = [network.config, network.config.get_text_config()]
        for config in self._configs:
            config.use_cache = False
        self._pad_token = getattr(self._configs[-1], "pad_token_id", None)
        for layers in network.modules():
            for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
                layer.register_forward_pre_hook(lambda *_: on_layer())
        with _refusing(str(folder), "cannot be run"):
            self._batch_tokens = BATCH_TOKENS if self._ignores_padding(dtype) else 0

    def score(self, encoded: Sequence[Encoded]) -> list[float]:
        """Those of like length share a batch. Each gets the score that it would get alone, up to rounding."""
        waiting = sorted(range(len(encoded)), key=lambda index: -len(encoded[index]))
        scores: dict[int, float] = {}
        while waiting:
            size = max(1, self._batch_tokens // len(encoded[waiting[0]]))
            batch, waiting = waiting[:size], waiting[size:]
            scores.update(zip(batch, self._forward([encoded[index] for index in batch]), strict=True))
        return [scores[index] for index in range(len(encoded))]

    @torch.inference_mode()
    def _forward(self, batch: Sequence[Encoded]) -> list[float]:
        # A decoder's score is read at the last token that is not padding, so a stand-in must end no conversation.
        last_tokens = {each.inputs["input_ids"][-1] for each in batch}
        pad = (
            next(token for token in count() if token not in last_tokens) if self._pad_token is None else self._pad_token
        )
        for config in self._configs:
            config.pad_token_id = pad
        rows = [each.inputs | {"attention_mask": [1] * len(each)} for each in batch]
        inputs = {
            name: pad_sequence([torch.tensor(row[name]) for row in rows], True, pad if name == "input_ids" else 0)
            for name in rows[0]
        }
        logits = self._network(**{name: values.to(self._device) for name, values in inputs.items()}).logits
        return logits.reshape(len(batch)).float().tolist()

    def _ignores_padding(self, dtype: torch.dtype) -> bool:
        """Some classifiers read their last position, whatever is there. Those get no batches."""
        pair = [self.reader.encode([QUESTION, TURN | {"content": "a b c " * words}]) for words in (1, 8)]
        alone = self._forward(pair[:1])[0]
        try:
            padded = self._forward(pair)[0]
        except (ValueError, RuntimeError, AssertionError):
            padded = torch.nan
        if abs(padded - alone) <= (1e-4 if dtype == torch.float32 else 5e-2) * max(1.0, abs(alone)):
            return True
        log.warning("padding changes the scores of reward.model, so it scores one response at a time")
        return False


def _is_remote(written: dict[str, Any]) -> bool:
    """A reward model often puts a head of its own on a type that transformers has."""
    return needs_remote_code(written) or _AUTO_CLASS in (written.get("auto_map") or {})


@contextmanager
def _refusing(path: str, problem: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("model.path", "reward.model", 1)) from None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"reward.model: {path} {problem} ({reason})") from error
