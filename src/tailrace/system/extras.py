"""Optional packages."""

import importlib.util

from tailrace.errors import InputError


def install_command(extra: str) -> str:
    return f"pip install 'tailrace[{extra}]'"


def require(extra: str, module: str, wanted_by: str) -> None:
    """It does not import the module, which can be slow, start a server or wake a driver."""
    spec = importlib.util.find_spec(module)
    if not (spec and spec.origin):  # a mere folder of that name, such as W&B leaves, has none
        raise InputError(f"{wanted_by} needs {module}: {install_command(extra)}")
