"""A model's files one tensor at a time, so that no process has to hold it whole.

A *name* is what the network calls a tensor, and a *key* is what the files call one.
"""

import json
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from tailrace.errors import InputError
from tailrace.model.conversion import Conversion
from tailrace.model.definition import meta_network
from tailrace.model.stored import INDEX, WEIGHTS, StoredTensors

_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_UNQUANTISED = ("F64", "F32", "F16", "BF16")

_Entry = tuple[str, Tensor]
"""The name that safetensors has for a dtype, and a tensor of that dtype and of the right shape."""


class Reader:
    """Reads the tensors of a folder's network by their names, with the values that transformers would load."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._network = folder, meta_network(folder)
        self.stored = StoredTensors(folder)
        self.conversion = Conversion(self._network, self.stored.shapes)
        sharing = defaultdict(list)
        for name, tensor in self._network.state_dict(keep_vars=True).items():
            sharing[id(tensor)].append(name)
        # For each name, those that the configuration ties it to and the files have. Of a tied pair, either may be it.
        self._tied = {
            name: [each for each in names if each in self.conversion.bundles]
            for names in sharing.values()
            for name in names
        }

    def fill(self, name: str, tensor: Tensor) -> Tensor:
        value = self.read(name)
        if value.shape != tensor.shape:
            raise InputError(
                f"model.path: {name} has the shape {list(value.shape)}, which config.json does not give it"
            )
        return tensor.copy_(value)

    def read(self, name: str) -> Tensor:
        """The result may be a view of a file."""
        source = name if name in self.conversion.bundles else self._stored_as(name)[0]
        self._check(source)
        return self.conversion.to_names(self.conversion.bundles[source], self.stored.read)[source]

    def has(self, name: str) -> bool:
        return bool(self._tied.get(name))

    def copies(self, name: str) -> list[str]:
        """List the names under which the files hold this tensor. A tied one may be stored twice."""
        names = self._stored_as(name)
        return [name] if name in names and self.has_own_head() else names

    def has_own_head(self) -> bool:
        """If so, transformers does not tie it to the embedding, whatever the configuration says."""
        return self._tied_differ

    @cached_property
    def _tied_differ(self) -> bool:
        return any(
            not torch.equal(self.read(name), self.read(names[0]))
            for name, names in self._tied.items()
            if name in names[1:]
        )

    def check(self) -> None:
        """Refuse files from which a parameter could not be read, or not be exported again. It reads no weights."""
        for name, _ in self._network.named_parameters():
            for each in self._stored_as(name):
                self._check(each)

    def _stored_as(self, name: str) -> list[str]:
        if not self.has(name):
            raise InputError(f"model.path: {self._folder} lacks some of its weights, such as {name}")
        return self._tied[name]

    def _check(self, name: str) -> None:
        bundle = self.conversion.bundles[name]
        self.conversion.check(bundle)
        for key in bundle.patterns:
            dtype = self.stored.dtypes[key]
            if dtype not in _UNQUANTISED and self._network.get_parameter_or_buffer(name).is_floating_point():
                raise InputError(f"model.path: {key} is quantised ({dtype}) in a way that cannot be dequantised")


class _Writer:
    """A safetensors file whose values come one at a time, in any order. The library's writer wants all at once."""

    def __init__(self, file: Path, entries: Mapping[str, _Entry]) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._places: dict[str, tuple[int, Tensor]] = {}
        self.nbytes = 0
        for key in sorted(entries, key=lambda key: -entries[key][1].itemsize):  # so that each is aligned
            dtype, like = entries[key]
            start, end = self.nbytes, self.nbytes + like.nbytes
            header[key] = {"dtype": dtype, "shape": list(like.shape), "data_offsets": [start, end]}
            self._places[key], self.nbytes = (start, like), end
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._file, self._header_bytes = file, file.write_bytes(struct.pack("<Q", len(text)) + text)

    def write(self, key: str, value: Tensor) -> None:
        start, like = self._places[key]
        if value.shape != like.shape:
            raise ValueError(f"{key} has the shape {list(like.shape)}, and its value has {list(value.shape)}")
        with self._file.open("r+b") as stream:
            stream.seek(self._header_bytes + start)
            stream.write(value.detach().to(like.dtype).cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def write_tensors(file: Path, like: Mapping[str, Tensor], value: Callable[[str], Tensor]) -> None:
    """Writes safetensors with the shapes and dtypes of `like`, asking for each value once and in order."""
    writer = _Writer(file, {name: (_DTYPES[tensor.dtype], tensor) for name, tensor in like.items()})
    for name in like:
        writer.write(name, value(name))


def write_weights(
    shapes: Mapping[str, torch.Size],
    value: Callable[[str], Tensor],
    source: Path,
    target: Path,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Writes the parameters in `dtype`, with the keys and the files of `source`, asking for each once and in order.

    Whatever else `source` holds is copied as it is, or dequantised if it is quantised.
    """
    reader = Reader(source)
    stored, conversion = reader.stored, reader.conversion
    copies = {name: reader.copies(name) for name in shapes}
    trained = {key for names in copies.values() for name in names for key in conversion.bundles[name].patterns}
    entries: dict[Path, dict[str, _Entry]] = defaultdict(dict)
    for key, file in stored.files.items():
        if key in trained:
            entries[file][key] = _DTYPES[dtype], torch.empty(stored.shapes[key], dtype=dtype, device="meta")
        elif stored.dtypes[key] == "F32":
            entries[file][key] = "F32", torch.empty(stored.shapes[key], dtype=torch.float32, device="meta")
        else:
            entries[file][key] = stored.dtypes[key], stored.read(key).to("meta")

    def values() -> Iterator[tuple[str, Tensor]]:
        for name in shapes:
            tensor = value(name).detach()
            yield from ((each, tensor) for each in copies[name])

    names = _file_names(list(entries), source)
    writers = {file: _Writer(target / name, entries[file]) for file, name in names.items()}
    for key, tensor in conversion.as_stored(values(), reader.read):
        writers[stored.files[key]].write(key, tensor)
    for key, file in stored.files.items():
        if key not in trained:
            writers[file].write(key, stored.read(key))

    if list(names.values()) != [WEIGHTS]:
        metadata = json.loads((source / INDEX).read_bytes()).get("metadata") if (source / INDEX).exists() else None
        index = {
            "metadata": (metadata or {}) | {"total_size": sum(writer.nbytes for writer in writers.values())},
            "weight_map": {key: names[file] for key, file in sorted(stored.files.items())},
        }
        (target / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _file_names(files: list[Path], source: Path) -> dict[Path, str]:
    """Keeps each file's name, unless the index leads out of the folder, where nothing may be written."""
    if all(file.parent == source for file in files):
        return {file: file.name for file in files}
    return {file: f"model-{number:05d}-of-{len(files):05d}.safetensors" for number, file in enumerate(files, 1)}
