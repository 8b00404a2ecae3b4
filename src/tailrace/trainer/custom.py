"""A user's own advantage or loss function."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tailrace.errors import InputError
from tailrace.usercode import find, naming, wanted_arguments


class Custom:
    """Takes tensors of one shape, and gives the function those that it declares. It must return that shape."""

    def __init__(self, key: str, given: str | Callable[..., Any], offered: Sequence[str]) -> None:
        self._key = key
        with naming(key):
            self._function = find(given)
            self._names = wanted_arguments(self._function, offered)

    def __call__(self, **arguments: Tensor) -> Tensor:
        try:
            result = self._function(**{name: arguments[name].clone() for name in self._names})
        except (MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):  # the device's fault, not the function's
            raise
        except Exception:
            raise InputError(f"{self._key} failed:\n{traceback.format_exc().rstrip()}") from None
        shape = next(iter(arguments.values())).shape
        if not isinstance(result, Tensor) or result.shape != shape:
            found = f"one of shape {list(result.shape)}" if isinstance(result, Tensor) else f"{result!r:.80}"
            raise InputError(f"{self._key} must return a tensor of its arguments' shape, {list(shape)}, not {found}")
        return result
