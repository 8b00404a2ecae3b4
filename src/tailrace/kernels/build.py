"""Compiling cpp/ for this machine, once. Installing Tailrace compiles nothing, and without a compiler it still runs."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

from tailrace.system.resources import cache_folders

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).with_name("cpp")
# GCC's OpenMP library is torch's too, so the kernels run on torch's threads and follow `set_num_threads`.
_FLAGS = "-std=c++17 -O3 -ffp-contract=fast -fno-math-errno -fopenmp -shared -fPIC -fvisibility=hidden"
_INSTRUCTIONS = {"AVX2": "-mavx2 -mfma", "AVX512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma"}


def instructions() -> str:
    """The flags for what torch itself uses here. ATEN_CPU_CAPABILITY lowers both."""
    level = torch.backends.cpu.get_cpu_capability()
    pairs = level == "AVX512" and torch.cpu.get_capabilities().get("avx512_bf16")
    return _INSTRUCTIONS.get(level, "") + " -mavx512bf16" * bool(pairs)


def build(instructions: str, folder: Path) -> Path:
    command = [*os.environ.get("CXX", "g++").split(), *_FLAGS.split(), *instructions.split()]
    sources = b"".join(file.read_bytes() for file in sorted(_SOURCES.iterdir()))
    # Unlike machines may share a home folder.
    name = hashlib.sha256(repr((command, platform.machine(), platform.libc_ver(), sources)).encode()).hexdigest()[:16]
    file = folder / f"kernels-{name}.so"
    if not file.exists():
        with FileLock(file.with_suffix(".lock"), timeout=300):
            if not file.exists():
                draft = file.with_suffix(".draft")
                command += [str(_SOURCES / "exports.cpp"), "-o", str(draft)]
                environment = os.environ | {"TMPDIR": str(folder)}  # for the compiler's own files
                subprocess.run(command, check=True, capture_output=True, text=True, timeout=240, env=environment)
                draft.replace(file)
    return file


def load(instructions: str) -> ctypes.CDLL:
    """Builds the library in the first folder from which it can then be loaded."""
    errors = []
    for folder in cache_folders():
        try:
            return ctypes.CDLL(str(build(instructions, folder)))
        except (OSError, subprocess.CalledProcessError) as error:
            errors.append(error)
    raise errors[-1]


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        return load(instructions())
    except (OSError, subprocess.SubprocessError) as error:
        reason = str(getattr(error, "stderr", "") or error).strip().partition("\n")[0]
        log.warning(
            "the CPU kernels need g++ 10 or later, and a home or temporary folder that can hold a program. "
            "Runs are much slower without them (%s)",
            reason,
        )
        return None
