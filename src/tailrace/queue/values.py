"""A plain value as a cell: MessagePack, with the raw bytes of any tensors and arrays in it placed after.

size (u64) | MessagePack | arrays, each aligned
"""

import importlib
import math
import sys
from collections.abc import Mapping, Sequence, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
import numpy as np
import torch
from msgspec.msgpack import Ext
from torch import Tensor

from tailrace.queue.layout import Bytes, aligned

DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}

_ALIGNMENT = 16
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_TUPLE, _TENSOR, _ARRAY, _NUMPY_SCALAR, _OBJECT_ARRAY, _SET, _TEXTUAL, _IMAGE = range(8)
_TEXTUAL_TYPES = {kind.__name__: kind for kind in (date, datetime, time, timedelta, Decimal, UUID)}
_CELL = 0  # the only extension in metadata
_ZEROS = np.zeros(64, np.uint8)
_encode = msgspec.msgpack.Encoder().encode


def padding(size: int, to: int) -> Bytes:
    return _ZEROS[: -size % to]


def tensor_bytes(tensor: Tensor) -> Bytes:
    """Copied only if the tensor is on a device, or is not contiguous."""
    if tensor.is_nested or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        raise TypeError("a nested, sparse, quantised or meta tensor has no plain bytes")
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # One element counts as contiguous whatever its stride, and viewing it as bytes needs a stride of 1.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


def as_tensor(content: Bytes, dtype: str) -> Tensor:
    """Flat, and on the same memory."""
    return torch.frombuffer(content, dtype=DTYPES[dtype]) if len(content) else torch.empty(0, dtype=DTYPES[dtype])


def encode_value(value: object) -> list[Bytes]:
    """The cell, in parts. Its length is a multiple of 16."""
    arrays: list[Bytes] = []
    size = 0

    def place(code: int, dtype: str, shape: tuple[int, ...], content: Bytes) -> Ext:
        nonlocal size
        start, size = size, size + aligned(len(content), _ALIGNMENT)
        arrays.extend([content, padding(len(content), _ALIGNMENT)])
        return Ext(code, _encode((dtype, shape, start)))

    def plain(item: Any) -> object:
        """msgspec would take dataclasses, enums and more, and silently give back something else."""
        if type(item) in _SCALARS:
            return item
        if isinstance(item, list):
            return item if _SCALARS.issuperset(map(type, item)) else [plain(each) for each in item]
        if isinstance(item, dict):
            return {_key(key): plain(each) for key, each in item.items()}
        if type(item) is tuple:
            return Ext(_TUPLE, _encode(plain(list(item))))
        if type(item) is set:
            return Ext(_SET, _encode(plain(list(item))))
        if type(item) is bytearray:
            return bytes(item)
        if type(item) in _TEXTUAL_TYPES.values():
            return Ext(_TEXTUAL, _encode((type(item).__name__, msgspec.to_builtins(item))))
        if isinstance(item, Tensor):
            return place(_TENSOR, str(item.dtype), tuple(item.shape), tensor_bytes(item))
        if isinstance(item, np.ndarray) and item.dtype == object:
            return Ext(_OBJECT_ARRAY, _encode((item.shape, plain(list(item.flat)))))
        if (type(item) is np.ndarray or isinstance(item, np.generic | np.memmap)) and item.dtype.kind in "biufcSUmM":
            array, code = np.asarray(item, order="C"), _NUMPY_SCALAR if isinstance(item, np.generic) else _ARRAY
            return place(code, array.dtype.str, array.shape, array.reshape(-1).view(np.uint8))
        if (pillow := sys.modules.get("PIL.Image")) and isinstance(item, pillow.Image):
            pixels = np.frombuffer(item.tobytes(), np.uint8)
            palette = (item.getpalette(None), item.palette.mode) if item.palette else None
            info = {key: each for key, each in item.info.items() if type(each) in _SCALARS or key == "transparency"}
            return Ext(_IMAGE, _encode(plain([item.mode, item.size, pixels, palette, info])))
        raise TypeError(f"a {type(item).__name__} is not a plain value, tensor or array, and nothing here is pickled")

    head = _encode(plain(value))
    head = len(head).to_bytes(8, "little") + head + bytes(-(8 + len(head)) % _ALIGNMENT)
    return [np.frombuffer(head, np.uint8), *arrays]


def decode_value(cell: Bytes) -> Any:
    end = 8 + int.from_bytes(cell.data[:8], "little")
    arrays = aligned(end, _ALIGNMENT)

    def extension(code: int, data: memoryview) -> Any:
        content = msgspec.msgpack.decode(data, ext_hook=extension)
        if code == _TUPLE:
            return tuple(content)
        if code == _SET:
            return set(content)
        if code == _TEXTUAL:
            return msgspec.convert(content[1], _TEXTUAL_TYPES[content[0]])
        if code == _IMAGE:
            return _image(*content)
        if code == _OBJECT_ARRAY:
            return np.fromiter(content[1], object, len(content[1])).reshape(content[0])
        dtype, shape, start = content
        if code == _TENSOR:
            size = math.prod(shape) * DTYPES[dtype].itemsize
            return as_tensor(cell[arrays + start : arrays + start + size], dtype).view(shape)
        array = np.frombuffer(cell, dtype, math.prod(shape), arrays + start).reshape(shape)  # refuses object dtypes
        return array[()] if code == _NUMPY_SCALAR else array

    return msgspec.msgpack.decode(cell.data[8:end], ext_hook=extension)


def pack_metadata(value: Any) -> Any:
    """Returns a copy of tags, custom metadata or a sampling configuration that MessagePack can carry as it is."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {_key(key): pack_metadata(each) for key, each in value.items()}
    if isinstance(value, np.generic | np.ndarray | Tensor):
        return Ext(_CELL, np.concatenate(encode_value(value)).tobytes()) if value.ndim else pack_metadata(value.item())
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes | bytearray):
        return [pack_metadata(each) for each in value]
    raise TypeError(f"a {type(value).__name__} cannot be metadata, which is numbers, text, arrays, lists and dicts")


def unpack_metadata(packed: Any) -> Any:
    """Returns a copy with the arrays and tensors that `pack_metadata` was given."""
    return msgspec.msgpack.decode(
        _encode(packed), ext_hook=lambda _, cell: decode_value(np.frombuffer(cell, np.uint8).copy())
    )


def _image(mode: str, size: tuple[int, int], pixels: Bytes, palette: Any, info: dict[str, Any]) -> object:
    image = importlib.import_module("PIL.Image").frombytes(mode, size, pixels.data)
    if palette:
        image.putpalette(*palette)
    image.info = info
    return image


def _key(key: object) -> object:
    plain = key.item() if isinstance(key, np.generic) else key
    if type(plain) not in _SCALARS:
        raise TypeError(f"a {type(key).__name__} cannot be the key of a dict")
    return plain
