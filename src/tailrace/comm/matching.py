"""Point-to-point messages as `torch.distributed` has them: matched by tag, and from a named rank or from any."""

import math
import threading
import zlib
from collections import defaultdict
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.comm.channel import Channel
from tailrace.comm.group import Group
from tailrace.comm.operations import describe
from tailrace.comm.reduction import as_bytes, copy
from tailrace.comm.work import Lane
from tailrace.device import CPU, is_cpu

_HEADER = torch.zeros(4, dtype=torch.int64)  # the tag, the dtype's code, the bytes, and whether they are on the host


class _Message(NamedTuple):
    src: int
    tag: int
    dtype_code: int
    content: Tensor


class _Receive(NamedTuple):
    src: int | None
    tag: int
    tensor: Tensor
    future: Future[int]

    def takes(self, message: _Message) -> bool:
        return self.src in (None, message.src) and self.tag == message.tag


class Matcher:
    """A rank's messages are read, in order, while some receive could take one. Those with other tags are kept."""

    def __init__(self, group: Group, size: int, timeout_s: float) -> None:
        self._group, self._timeout_s = group, timeout_s
        self._peers = [rank for rank in range(size) if rank != group.rank]
        self._lanes: dict[tuple[int, int], Lane] = defaultdict(Lane)  # by source and destination
        self._lock = threading.Lock()
        self._receives: list[_Receive] = []
        self._kept: list[_Message] = []
        self._reading: set[int] = set()
        self._accelerator: torch.device | None = None

    def send(self, tensor: Tensor, dst: int, tag: int) -> Future[None]:
        describe(tensor)
        with self._lock:
            return self._lanes[self._group.rank, dst].submit(partial(self._send, tensor, dst, tag))

    def receive(self, tensor: Tensor, src: int | None, tag: int) -> Future[int]:
        """The future gives the sender's rank. Until a message has come, it may be cancelled."""
        describe(tensor)
        receive = _Receive(src, tag, tensor, Future())
        with self._lock:
            if not is_cpu(tensor.device):
                self._accelerator = tensor.device
            for place, message in enumerate(self._kept):
                if receive.takes(message):
                    _deliver(self._kept.pop(place), receive)
                    return receive.future
            self._receives.append(receive)
            for peer in set(self._peers if src is None else [src]) - self._reading:
                self._reading.add(peer)
                self._lanes[peer, self._group.rank].submit(partial(self._read_from, peer))
        return receive.future

    def close(self, timeout_s: float) -> None:
        """Waits for the threads, which end once the group has been closed."""
        for lane in list(self._lanes.values()):
            lane.close(timeout_s)
        self._lanes.clear()

    def _send(self, tensor: Tensor, dst: int, tag: int) -> None:
        channel = self._group.channel(self._group.rank, dst, "tagged")
        header = torch.tensor([tag, _code(tensor.dtype), tensor.nbytes, is_cpu(tensor.device)])
        content = as_bytes(tensor.detach().resolve_conj().resolve_neg())
        channel.transfer("a header", header, len(header), [header], self._timeout_s)
        channel.transfer("a message", content, len(content), [content], self._timeout_s)

    def _read_from(self, src: int) -> None:
        try:
            channel, wanted = self._group.channel(src, self._group.rank, "tagged"), True
            while wanted:
                wanted = self._hand_over(self._next_message(channel))
        except Exception as error:
            self._fail(src, error)

    def _next_message(self, channel: Channel) -> _Message:
        header = channel.transfer("a header", _HEADER, len(_HEADER), None, math.inf)  # `Work.wait` keeps the deadline
        assert header is not None
        tag, dtype_code, size, on_cpu = header.tolist()
        device = CPU.name if on_cpu else self._accelerator or torch.accelerator.current_accelerator()
        nothing = torch.empty(0, dtype=torch.uint8, device=device)
        content = channel.transfer("a message", nothing, size, None, self._timeout_s)
        return _Message(channel.peer.rank, tag, dtype_code, nothing if content is None else content)

    def _hand_over(self, message: _Message) -> bool:
        """Returns whether some receive still waits for that rank."""
        with self._lock:
            for receive in self._receives:
                if receive.takes(message) and receive.future.set_running_or_notify_cancel():
                    _deliver(message, receive)
                    break
            else:
                self._kept.append(message._replace(content=message.content.clone()))
            self._receives = [receive for receive in self._receives if not receive.future.done()]
            if not any(receive.src in (None, message.src) for receive in self._receives):
                self._reading.remove(message.src)
            return message.src in self._reading

    def _fail(self, src: int, error: Exception) -> None:
        """A receive from any rank fails only when none is left to send."""
        with self._lock:
            self._reading.discard(src)
            for receive in self._receives:
                hopeless = receive.src == src or (receive.src is None and not self._reading)
                if hopeless and receive.future.set_running_or_notify_cancel():
                    receive.future.set_exception(error)
            self._receives = [receive for receive in self._receives if not receive.future.done()]


def _deliver(message: _Message, receive: _Receive) -> None:
    """A shorter message fills the start of the tensor."""
    tensor, size = receive.tensor.detach(), len(message.content)
    try:
        if message.dtype_code != _code(tensor.dtype):
            raise ValueError(f"rank {message.src} sent another dtype than that of {describe(tensor)}")
        if size > tensor.nbytes or (size < tensor.nbytes and not tensor.is_contiguous()):
            raise ValueError(f"rank {message.src} sent {size // tensor.itemsize} elements to {describe(tensor)}")
        if size:
            with torch.inference_mode():  # the tensor may have been made in it
                content = message.content.view(tensor.dtype).to(tensor.device)
                copy(tensor if size == tensor.nbytes else tensor.view(-1)[: len(content)], content)
    except Exception as error:
        receive.future.set_exception(error)
    else:
        receive.future.set_result(message.src)


def _code(dtype: torch.dtype) -> int:
    return zlib.crc32(str(dtype).encode())
