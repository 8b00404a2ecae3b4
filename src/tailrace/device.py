"""Outside the kernels and the verl converter, the only file that tells cpu, cuda and npu apart."""

import functools
import gc
import importlib
import importlib.util
import logging
import os
import platform
import shutil
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from tailrace.errors import InputError
from tailrace.system.resources import cache_folders, free_memory, usable_cores, usable_memory
from tailrace.system.startup import cpu_environment

log = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
_BROKEN_PLUGIN = (
    "torch_npu is installed and cannot be imported: {}\n"
    "It needs CANN (source its set_env.sh) and the CPU build of the torch that has its own version. "
    "To do without it, set TORCH_DEVICE_BACKEND_AUTOLOAD=0 and name another device."
)
_HCCL_DEFAULTS = {
    # Its own ports are fixed, so a second process on the same host or NPU could not listen.
    "HCCL_HOST_SOCKET_PORT_RANGE": "auto",
    "HCCL_NPU_SOCKET_PORT_RANGE": "auto",
    "HCCL_CONNECT_TIMEOUT": "3600",  # it would give a rank that comes late only 120 s
}

try:
    import torch
except RuntimeError as error:  # torch imports torch_npu by itself, and fails if that does
    if "torch_npu" not in str(error):
        raise
    raise InputError(_BROKEN_PLUGIN.format(error.__cause__)) from error


class Kind(NamedTuple):
    name: str
    """As torch and the `device` setting spell it."""
    resource: str
    """As Ray counts it."""
    backend: str
    """For `torch.distributed`, with Gloo for what is in host memory."""
    visibility: str | None = None
    """The variable that lists the devices which a process may use. The CPU has none."""
    fuses_masks: bool = True
    """Whether torch's attention takes an additive mask without holding all the scores."""


CPU = Kind("cpu", "CPU", "gloo")
ACCELERATORS = (
    Kind("cuda", "GPU", "cpu:gloo,cuda:nccl", "CUDA_VISIBLE_DEVICES"),
    Kind("npu", "NPU", "cpu:gloo,npu:hccl", "ASCEND_RT_VISIBLE_DEVICES", fuses_masks=False),
)
KINDS = {kind.name: kind for kind in (CPU, *ACCELERATORS)}


class Hardware(NamedTuple):
    """What the memory plan knows of a device."""

    kind: Kind
    memory: int
    """All its bytes. What is free would differ between workers, and between one run and the next."""
    dtype: torch.dtype

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Hardware":
        if is_cpu(device):
            return cls(CPU, usable_memory(), dtype)
        return cls(
            KINDS[device.type], torch.get_device_module(device).get_device_properties(device).total_memory, dtype
        )

    @classmethod
    def largest(cls, kind: Kind, dtype_name: str) -> "Hardware":
        """Describe the largest such device that this process sees."""
        devices = [torch.device(kind.name, index) for index in range(device_count(kind))]
        return max((cls.of(each, choose_dtype(dtype_name, each)) for each in devices), key=lambda own: own.memory)

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def choose_device(name: str) -> torch.device:
    """The first visible device of that kind. A launcher shows each worker only its own."""
    if name not in ("auto", *KINDS):
        raise InputError(f"device is {name}, and must be auto, {', '.join(KINDS)}")
    for kind in ACCELERATORS:
        if name in ("auto", kind.name) and device_count(kind):
            return torch.device(kind.name, 0)
        if name == kind.name:
            raise InputError(f"device is {name}, but torch finds no such device on this machine: {absence(kind)}")
    if name == "auto" and hasattr(torch, "npu"):
        log.warning("using the CPU, since torch_npu finds no device: %s", absence(KINDS["npu"]))
    if name == "auto" and _has_nvidia_gpu() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        log.warning("using the CPU, though this machine has a GPU: %s", absence(KINDS["cuda"]))
    return torch.device("cpu")


def _has_nvidia_gpu() -> bool:
    """Ask the system and not torch, which sees none if the driver is too old for it."""
    return any(_DEVICE_FILES.glob("nvidia[0-9]*")) or (
        (_DEVICE_FILES / "dxg").exists() and bool(shutil.which("nvidia-smi"))
    )


def device_count(kind: Kind) -> int:
    """How many this process can see."""
    if kind.name == "npu" and not _import_torch_npu():
        return 0
    module = getattr(torch, kind.name)
    return module.device_count() if module.is_available() else 0


def _import_torch_npu() -> bool:
    """Whether it is installed. It creates `torch.npu`."""
    if not importlib.util.find_spec("torch_npu"):
        return False
    try:
        importlib.import_module("torch_npu")
    except Exception as error:  # for some parts of CANN it raises a bare Exception
        raise InputError(_BROKEN_PLUGIN.format(error)) from error
    return True


def absence(kind: Kind) -> str:
    """The likeliest reason why there is no such device."""
    if kind.name == "cuda" and not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    if kind.name == "npu" and not hasattr(torch, "npu"):
        return "torch_npu is not installed"
    if (visible := os.environ.get(kind.visibility or "")) is not None:
        rule = ", and must list numbers in rising order, with commas and no spaces" if kind.name == "npu" else ""
        return f"{kind.visibility} is {visible!r}{rule}"
    if kind.name == "cuda" and _has_nvidia_gpu():
        return (
            f"torch {torch.__version__} is built for CUDA {torch.version.cuda}. If nvidia-smi shows a lower CUDA "
            "version, update the driver, or install a torch that is built for that version"
        )
    return f"see whether {'npu-smi info' if kind.name == 'npu' else 'nvidia-smi'} lists one"


def device_name(device: torch.device) -> str:
    if is_cpu(device):
        return f"{usable_cores()} cores of {platform.machine()}"
    return str(torch.get_device_module(device).get_device_name(device))


def describe_device(device: torch.device) -> str:
    """Its make and its memory."""
    if is_cpu(device):
        free, total = free_memory(), usable_memory()
    else:
        free, total = torch.get_device_module(device).mem_get_info(device)
    return f"{device_name(device)}, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free"


def describe_toolkit(device: torch.device) -> str:
    """The versions of what lies between torch and the device."""
    if device.type == "npu":
        plugin = importlib.import_module("torch_npu")
        return f"torch_npu {plugin.__version__}, CANN {plugin.npu.utils.get_cann_version() or 'unknown'}"
    return torch.backends.cpu.get_cpu_capability() if is_cpu(device) else f"CUDA {torch.version.cuda}"


def is_cpu(device: torch.device) -> bool:
    """Whether the arithmetic runs on the cores that all workers share."""
    return device.type == "cpu"


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if is_cpu(device):
        # Without these instructions bfloat16 is emulated, and about nine times slower than float32.
        features = torch.cpu.get_capabilities() if torch.backends.cpu.get_cpu_capability() == "AVX512" else {}
        fast = features.get("avx512_bf16") or features.get("amx_bf16")
    elif device.type == "npu":
        fast = torch.get_device_module(device).is_bf16_supported()
    else:
        fast = torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if fast else torch.float32


@functools.cache
def has_matrix_unit() -> bool:
    """Whether the CPU multiplies whole tiles of bfloat16 in one instruction."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(torch.cpu.get_capabilities().get("amx_bf16"))


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """Triton comes with torch's CUDA build, even into images that lack what it needs to launch a kernel."""
    if device.type != "cuda" or not importlib.util.find_spec("triton"):
        return False
    writable_home = os.access(os.path.expanduser("~"), os.W_OK)  # noqa: PTH111
    if not writable_home and not {"TRITON_CACHE_DIR", "TRITON_HOME"} & os.environ.keys():
        os.environ["TRITON_HOME"] = str(next(folder for folder in cache_folders() if os.access(folder, os.W_OK)))
    try:
        _try_triton(device)
    except Exception as error:  # a compiler or a driver may raise anything
        if is_out_of_memory(error):
            raise
        log.warning(
            "doing without Triton, which is slower. It needs a C compiler and Python.h: gcc and python3-dev (%s)",
            f"{type(error).__name__}: {error}".partition("\n")[0][:300],
        )
        return False
    return True


def _try_triton(device: torch.device) -> None:
    kernel = importlib.import_module("tailrace.system.triton_trial").count
    with torch.accelerator.device_index(device.index):
        kernel[(1,)](out := torch.zeros(4, dtype=torch.int32, device=device), 4)
    if out.tolist() != [0, 1, 2, 3]:
        raise ArithmeticError(f"a kernel that counts gave {out.tolist()}")


def collective_library(device: torch.device) -> Any:
    """The class that moves tensors between accelerators of this kind."""
    owner, name = ("torch_npu", "HCCL") if device.type == "npu" else ("torch", "NCCL")
    for prefix in ("TORCH_HCCL", "HCCL") if device.type == "npu" else ("TORCH_NCCL",):
        os.environ.setdefault(f"{prefix}_ASYNC_ERROR_HANDLING", "0")  # or a peer's failure ends this process too
    if device.type == "npu":
        os.environ.update(process_environment(KINDS["npu"]))
    else:
        # torch cannot abort a communicator while it connects, and ends the process if an abort takes eight minutes.
        os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", "180")
    try:
        return getattr(importlib.import_module(f"{owner}._C._distributed_c10d"), f"ProcessGroup{name}")
    except (ImportError, AttributeError) as error:
        raise ImportError(f"collectives on {device.type} need {name}, which this {owner} lacks") from error


def collective_options(library: Any, name: str, timeout: timedelta) -> Any:
    """`name` is the same on all the ranks, and no other group of this process has it."""
    options = library.Options()
    options._timeout = timeout
    if hasattr(options, "group_id"):  # HCCL tells its communicators apart by this
        options.group_id = name
    if hasattr(options, "config"):  # NCCL's
        options.config.blocking = 0  # or it is not safe to abort while another thread is in a call
        # torch hands out the same 32 streams in turn. Those of this priority are never one that captures a graph.
        options.is_high_priority_stream = True
    return options


def abort_collectives(group: Any) -> None:
    if hasattr(group, "abort_hccl_comm"):  # HCCL's `abort` is the one that it inherits, which does nothing
        group.abort_hccl_comm("its members have changed")
    else:
        group.abort()


def loopback_environment() -> dict[str, str]:
    """Variables that keep `torch.distributed` off the network, for ranks on one host."""
    interface = "lo0" if platform.system() == "Darwin" else "lo"
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"), interface)


def device_identity(device: torch.device) -> str:
    """Equal in all processes that compute on this very accelerator, whatever each calls it."""
    if device.type == "cuda":
        return str(torch.cuda.get_device_properties(device).uuid)
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    return f"{socket.gethostname()} {visible.split(',')[device.index].strip() if visible else device.index}"


def maps_memory(device: torch.device) -> bool:
    """Whether the next two functions work."""
    return device.type == "cuda"


def share_device_memory(tensor: torch.Tensor) -> Sequence[Any]:
    """Plain values, with which one other process on this host can map the tensor's storage."""
    return tensor.untyped_storage()._share_cuda_()


def map_device_memory(handle: Sequence[Any], device: torch.device) -> torch.Tensor:
    storage = torch.UntypedStorage._new_shared_cuda(device.index, *handle[1:])
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def ray_options(kind: Kind, amount: float) -> dict[str, Any]:
    """For an actor that takes this much of the kind, and nothing else. Ray has words of its own for two of them."""
    own = {"CPU": "num_cpus", "GPU": "num_gpus"}.get(kind.resource)
    return {"num_cpus": 0} | ({own: amount} if own else {"resources": {kind.resource: amount}})


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def current_stream(device: torch.device) -> Any:
    """Return the stream on which the calling thread queues its work. The CPU has none."""
    return None if is_cpu(device) else torch.get_device_module(device).current_stream(device)


@functools.cache
def side_stream(device: torch.device) -> Any:
    """Return the stream on which this process moves weights, so that they do not queue behind its computing."""
    return None if is_cpu(device) else torch.get_device_module(device).Stream(device)


@contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """Queue the calling thread's work on a stream from one of the two functions above."""
    if stream is None:
        yield
        return
    module = torch.get_device_module(stream.device)
    with module.device(stream.device), module.stream(stream):
        yield


def staging_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Make a host tensor for a copy to or from `device`. For an accelerator it is pinned, so that needs no CPU."""
    if not is_cpu(device):
        try:
            return torch.empty(shape, dtype=dtype, pin_memory=True)
        except RuntimeError as error:  # some systems, such as WSL, allow little
            log.info("weights go through pageable memory, since no more can be pinned: %s", error)
    return torch.empty(shape, dtype=dtype)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a host tensor itself, and of any other a pinned copy. It waits for the current stream alone."""
    return tensor if tensor.is_cpu else staging_buffer(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


def is_out_of_memory(error: BaseException) -> bool:
    """The allocators of the CPU and of some NPU releases raise a plain RuntimeError."""
    words = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(each in str(error) for each in words)


def empty_cache(device: torch.device) -> None:
    """Give back the memory that no tensor is using, that of unreachable ones included."""
    gc.collect()
    if not is_cpu(device):
        torch.get_device_module(device).empty_cache()


def free_device_memory(device: torch.device) -> int:
    """Return the bytes of an accelerator that no process holds just now."""
    empty_cache(device)
    return int(torch.get_device_module(device).mem_get_info(device)[0])


def use_expandable_segments(device: torch.device) -> None:
    """Let the allocator grow its blocks, so that passes of varying sizes leave no gaps. A user's own choice stands."""
    if device.type == "cuda" and not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def process_environment(kind: Kind) -> dict[str, str]:
    """Variables for a process that will compute on such a device. Systems that do not know them ignore them."""
    if kind != CPU:
        return {name: os.environ.get(name, value) for name, value in _HCCL_DEFAULTS.items() if kind.name == "npu"}
    return cpu_environment()


def set_device(device: torch.device, *, repeatable: bool) -> None:
    """Make `device` this process's own. The CPU's kernels always repeat exactly; an accelerator's must be asked to."""
    if not is_cpu(device):
        torch.get_device_module(device).set_device(device)
        os.environ.pop("RANK_TABLE_FILE", None)  # HCCL would take the job's table of ranks for that of our groups
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention takes half a second to plan each new shape
        if repeatable:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)
