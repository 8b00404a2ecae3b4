"""The tensors in a model's safetensors files, by their keys there. Quantised ones are seen as dequantised."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from tailrace.errors import InputError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_METHODS = ("mxfp4", "fp8")


def weight_files(folder: Path) -> list[Path]:
    """List the files that transformers would read. An index beside a single file is left over from other weights."""
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    return [folder / name for name in sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))]


def read_quantization(folder: Path) -> dict[str, Any]:
    """Return the folder's `quantization_config`, which is empty if it has none. Refuse one that cannot be undone."""
    config = json.loads((folder / "config.json").read_bytes())
    found = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}
    if found and (method := found.get("quant_method", "an unnamed method")) not in _METHODS:
        raise InputError(
            f"model.path: {folder} is quantised with {method}, and only {' and '.join(_METHODS)} can be dequantised "
            "for training: give the model that it was made from"
        )
    return found


class StoredTensors:
    def __init__(self, folder: Path) -> None:
        self._folder, self._quantization = folder, read_quantization(folder)
        self._places: dict[str, Path] = {}
        self.shapes: dict[str, torch.Size] = {}
        self.dtypes: dict[str, str] = {}  # by the names that safetensors has for them
        for path in weight_files(folder):
            with safe_open(path, "pt") as file:
                for key in file.offset_keys():
                    header = file.get_slice(key)
                    self._places[key] = path
                    self.shapes[key] = torch.Size(header.get_shape())
                    self.dtypes[key] = header.get_dtype()
        self.files = dict(self._places)
        self._packed: set[str] = set()
        self._scaled: set[str] = set()
        if self._quantization:
            self._find_quantised()

    def read(self, key: str) -> Tensor:
        if key in self._packed:
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            blocks, scales = self._read_raw(f"{key}_blocks"), self._read_raw(f"{key}_scales")
            return convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        if key in self._scaled:
            return _scale_blocks(self._read_raw(key), self._read_raw(f"{key}_scale_inv"), self._block(key))
        return self._read_raw(key)

    def _read_raw(self, key: str) -> Tensor:
        with safe_open(self._places[key], "pt") as file:  # anew each time, or all that is read stays mapped
            return file.get_tensor(key)

    def _find_quantised(self) -> None:
        """Replace each quantised tensor and its scales with one entry in float32."""
        used = [key for key in self.files if key.endswith("activation_scale")]
        for key in self._places:
            stem = key.removesuffix("_blocks")
            if key.endswith("_blocks") and f"{stem}_scales" in self._places:
                experts, outputs, groups, size = self.shapes[key]  # a byte holds two values
                self.shapes[stem] = torch.Size([experts, groups * size * 2, outputs])
                self.files[stem], self.dtypes[stem] = self.files[key], "F32"
                self._packed.add(stem)
                used += [key, f"{stem}_scales"]
            elif self.dtypes[key] == "F8_E4M3" and f"{key}_scale_inv" in self._places:
                self._check_scales(key)
                self.dtypes[key] = "F32"
                self._scaled.add(key)
                used.append(f"{key}_scale_inv")
        for key in used:
            del self.files[key], self.shapes[key], self.dtypes[key]
        # Left as they are, their weights would be read without them.
        if left := [key for key in self.files if key.endswith("_scale_inv")]:
            raise InputError(f"model.path: {self._folder} has {left[0]}, but no FP8 weight that it is the scale of")

    def _block(self, key: str) -> tuple[int, int]:
        """Without a block size, each matrix has one scale."""
        rows, columns = self._quantization.get("weight_block_size", (128, 128)) or self.shapes[key][-2:]
        return rows, columns

    def _check_scales(self, key: str) -> None:
        *stack, rows, columns = self.shapes[key]
        height, width = self._block(key)
        grid, found = torch.Size([*stack, -(-rows // height), -(-columns // width)]), self.shapes[f"{key}_scale_inv"]
        if found != grid and not found.numel() == grid.numel() == grid[:-2].numel():
            raise InputError(
                f"model.path: {key}_scale_inv has the shape {list(found)}, but blocks of {height} by {width} "
                f"in a weight of {list(self.shapes[key])} need {list(grid)}"
            )


def _scale_blocks(weight: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    """weight: [..., R, C], scales: [..., ceil(R / height), ceil(C / width)] -> float32 [..., R, C].

    transformers works out the block size from the two shapes, which fails where the last block is short, as it is in
    DeepSeek-V3's attention.
    """
    *stack, rows, columns = weight.shape
    height, width = block
    factors = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()  # bytes are exponents
    factors = factors.reshape(*stack, -(-rows // height), -(-columns // width))
    by_row = factors[..., torch.arange(rows) // height, :]
    return weight.float().mul_(by_row[..., torch.arange(columns) // width])
