"""A model's files one tensor at a time, so that no process has to hold it whole.

transformers computes with all the experts of a mixture in one tensor, and most files have each expert by itself.
"""

import json
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from tailrace.errors import InputError
from tailrace.model.files import INDEX, weight_files

HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_EXPERTS = {"experts.gate_up_proj": ("gate_proj", "up_proj"), "experts.down_proj": ("down_proj",)}
_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16"}

_Entry = tuple[str, Tensor]
"""The name that safetensors has for a dtype, and a tensor of that dtype and of the right shape."""


class Reader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files = {key: file for file in weight_files(folder) for key in safe_open(file, "pt").offset_keys()}

    def parts(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yields views of a parameter, under the keys that these files have for them."""
        for key, part in [(name, tensor)] if self._key(name) else as_stored(name, tensor):
            if (found := self._key(key)) is None:
                raise InputError(f"model.path: {self._folder} lacks some of its weights, such as {key}")
            yield found, part

    def fill(self, name: str, tensor: Tensor) -> Tensor:
        for key, part in self.parts(name, tensor):
            stored = self.read(key)
            if stored.shape != part.shape:
                shape = list(stored.shape)
                raise InputError(f"model.path: {key} has the shape {shape}, which config.json does not give it")
            part.copy_(stored)
        return tensor

    def read(self, key: str) -> Tensor:
        with safe_open(self.files[key], "pt") as file:  # anew each time, or all that is read stays mapped
            return file.get_tensor(key)

    def has_own_head(self) -> bool:
        """If so, transformers does not tie it to the embedding, whatever the configuration says."""
        return {HEAD, _EMBEDDING} <= self.files.keys() and not torch.equal(self.read(HEAD), self.read(_EMBEDDING))

    def _key(self, name: str) -> str | None:
        spellings = [name, name.removeprefix("model.")]
        if name == _EMBEDDING:  # of a tied pair, either may be the one that is stored
            spellings.append(HEAD)
        return next((key for key in spellings if key in self.files), None)


class _Writer:
    """A safetensors file whose values come one at a time, in any order. The library's writer wants all at once."""

    def __init__(self, file: Path, entries: Mapping[str, _Entry]) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._places: dict[str, tuple[int, torch.dtype]] = {}
        self.nbytes = 0
        for key in sorted(entries, key=lambda key: -entries[key][1].itemsize):  # so that each is aligned
            dtype, like = entries[key]
            start, end = self.nbytes, self.nbytes + like.nbytes
            header[key] = {"dtype": dtype, "shape": list(like.shape), "data_offsets": [start, end]}
            self._places[key], self.nbytes = (start, like.dtype), end
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._file, self._header_bytes = file, file.write_bytes(struct.pack("<Q", len(text)) + text)

    def write(self, key: str, value: Tensor) -> None:
        start, dtype = self._places[key]
        with self._file.open("r+b") as stream:
            stream.seek(self._header_bytes + start)
            stream.write(value.detach().to(dtype).cpu().reshape(-1).view(torch.uint8).numpy().data)


def write_tensors(file: Path, like: Mapping[str, Tensor], value: Callable[[str], Tensor]) -> None:
    """Writes safetensors with the shapes and dtypes of `like`, asking for each value once and in order."""
    writer = _Writer(file, {name: (_DTYPES[tensor.dtype], tensor) for name, tensor in like.items()})
    for name in like:
        writer.write(name, value(name))


def write_weights(shapes: Mapping[str, torch.Size], value: Callable[[str], Tensor], source: Path, target: Path) -> None:
    """Writes the parameters in float32, with the keys and the files of `source`, asking for each once and in order.

    What `source` holds besides the model's parameters is copied as it is.
    """
    reader = Reader(source)

    def parts(name: str, tensor: Tensor) -> dict[str, Tensor]:
        found = dict(reader.parts(name, tensor))
        if name == _EMBEDDING and HEAD not in shapes and HEAD in reader.files:  # tied, and stored all the same
            found[HEAD] = tensor
        return found

    entries: dict[str, _Entry] = {}
    for name, shape in shapes.items():
        blank = torch.empty(shape, dtype=torch.float32, device="meta")
        entries |= {key: (_DTYPES[part.dtype], part) for key, part in parts(name, blank).items()}
    untrained = [key for key in reader.files if key not in entries]
    for key in untrained:
        with safe_open(reader.files[key], "pt") as file:
            entries[key] = file.get_slice(key).get_dtype(), file.get_tensor(key).to("meta")

    names = _file_names(list(dict.fromkeys(reader.files.values())), source)
    writers = {
        file: _Writer(target / name, {key: entries[key] for key in reader.files if reader.files[key] == file})
        for file, name in names.items()
    }
    for name in shapes:
        for key, part in parts(name, value(name)).items():
            writers[reader.files[key]].write(key, part)
    for key in untrained:
        writers[reader.files[key]].write(key, reader.read(key))

    if list(names.values()) != ["model.safetensors"]:
        metadata = json.loads((source / INDEX).read_bytes()).get("metadata") if (source / INDEX).exists() else None
        index = {
            "metadata": (metadata or {}) | {"total_size": sum(writer.nbytes for writer in writers.values())},
            "weight_map": {key: names[file] for key, file in sorted(reader.files.items())},
        }
        (target / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _file_names(files: list[Path], source: Path) -> dict[Path, str]:
    """Keeps each file's name, unless the index leads out of the folder, where nothing may be written."""
    if all(file.parent == source for file in files):
        return {file: file.name for file in files}
    return {file: f"model-{number:05d}-of-{len(files):05d}.safetensors" for number, file in enumerate(files, 1)}


def as_stored(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Views of a parameter, under the names that files give them."""
    if not (projections := _EXPERTS.get(".".join(name.split(".")[-2:]))):
        yield name, tensor
        return
    for number, expert in enumerate(tensor):
        for projection, part in zip(projections, expert.chunk(len(projections)), strict=True):
            yield f"{name.rpartition('.')[0]}.{number}.{projection}.weight", part
