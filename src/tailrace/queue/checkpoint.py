"""Checkpoints. The controller takes a snapshot and keeps its blocks alive, and a client copies them to a folder:

    queue.json      the format's version, the caller's metadata, and the name, sizes and checksum of the data file
    queue-*.bin     the snapshot (MessagePack), and then each block

Replacing queue.json is the one step that makes a save count, so a save that fails leaves the one before it whole.
While it runs, queue.journal names its data file and the one before, so that the next save can remove what a kill has
left. No other file is ever deleted.
"""

import contextlib
import os
import secrets
import socket
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from filelock import FileLock

from tailrace.queue import messages
from tailrace.queue.backends import BlocksMissing
from tailrace.queue.layout import Block, Bytes, Size, Span
from tailrace.queue.session import Session
from tailrace.system.disk import Damaged, make_durable, reading, require_format

FORMAT = 1
_MANIFEST, _LOCK, _JOURNAL = "queue.json", "queue.lock", "queue.journal"
_DataName = Annotated[str, msgspec.Meta(pattern=r"^queue-[0-9a-f]+\.bin$")]
_READ_BYTES, _READ_SPANS = 64 << 20, 4096
_PATIENCE_S = 600.0  # a snapshot takes seconds for each million rows


class _Manifest(msgspec.Struct):
    format: int
    metadata: Any
    file: _DataName
    crc32: int
    snapshot_bytes: Size
    blocks: list[tuple[Size, Size]]
    """Ids and sizes, in the order of the file."""


def save(session: Session, path: str | os.PathLike[str], metadata: Any) -> None:
    msgspec.json.encode(metadata)  # refused now, not after the copying
    (folder := Path(path)).mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK, timeout=_PATIENCE_S):
        previous = _previous_data(folder)
        _remove_leftovers(folder)
        target, draft = folder / f"queue-{secrets.token_hex(8)}.bin", folder / f"{_MANIFEST}.partial"
        try:
            (folder / _JOURNAL).write_bytes(msgspec.json.encode([*previous, target.name]))
            manifest = _write_data(session, target, metadata)
            draft.write_bytes(msgspec.json.encode(manifest))
            make_durable(target)
            make_durable(draft)
            draft.replace(folder / _MANIFEST)
            make_durable(folder)
        finally:
            draft.unlink(missing_ok=True)
            _remove_leftovers(folder)


def _previous_data(folder: Path) -> list[str]:
    """Returns the name of the folder's data file, if it has one. A queue.json that may be anyone's is refused."""
    try:
        return [_read_manifest(folder).file] if exists(folder) else []
    except Damaged:
        raise ValueError(
            f"{folder / _MANIFEST} is damaged, or is not a queue's checkpoint, and a save would replace it: "
            "move it away, or save in another folder"
        ) from None


def _remove_leftovers(folder: Path) -> None:
    if (journal := folder / _JOURNAL).exists():
        with contextlib.suppress(msgspec.DecodeError):  # a journal that was cut short has no data file yet
            written = msgspec.json.decode(journal.read_bytes(), type=set[_DataName])
            for name in written.difference(_previous_data(folder)):
                (folder / name).unlink(missing_ok=True)
        journal.unlink()


def load(session: Session, path: str | os.PathLike[str]) -> Any:
    manifest = _read_manifest(folder := Path(path))
    target, blocks = folder / manifest.file, {}
    expected = manifest.snapshot_bytes + sum(size for _, size in manifest.blocks)
    if not target.exists() or target.stat().st_size != expected:
        raise ValueError(f"{target} is damaged: it should have {expected:,} bytes")
    with target.open("rb") as file, session.control.line() as line:
        checksum = zlib.crc32(state := file.read(manifest.snapshot_bytes))
        for saved, size in manifest.blocks:
            checksum = zlib.crc32(content := file.read(size), checksum)
            try:
                reserve = messages.Reserve(size, socket.gethostname(), 0.0)
                blocks[saved] = session.store(line, reserve, [np.frombuffer(content, np.uint8)])
            except (TimeoutError, ValueError) as error:
                raise MemoryError(
                    f"{folder} does not fit in the queue, beside any rows that it would replace ({error}): "
                    "clear the partitions first, or add storage"
                ) from None
        if checksum != manifest.crc32:
            raise ValueError(f"{target} is damaged: its checksum is wrong")
        line.call(messages.Restore(len(state)), payload=[state, msgspec.msgpack.encode(blocks)], wait_s=_PATIENCE_S)
        line.holding = False
    return manifest.metadata


def exists(path: str | os.PathLike[str]) -> bool:
    return (Path(path) / _MANIFEST).exists()


def _write_data(session: Session, target: Path, metadata: Any) -> _Manifest:
    with session.control.line() as line, target.open("wb") as file:
        line.holding = True  # the blocks are let go when the line is hung up, however this ends
        line.read_payload(state := bytearray(line.call(messages.Save(), int, wait_s=_PATIENCE_S)))
        line.read_payload(listed := bytearray(line.connection.unread))
        blocks = msgspec.msgpack.decode(listed, type=list[Block])
        file.write(state)
        checksum = zlib.crc32(state)
        try:
            for content in _contents(session, blocks):
                file.write(content.data)
                checksum = zlib.crc32(content.data, checksum)
        except BlocksMissing as missing:
            line.call(messages.Lose(missing.ids))
            raise ConnectionError("storage lost rows while they were being saved; save again") from None
        line.call(messages.Release())
    return _Manifest(FORMAT, metadata, target.name, checksum, len(state), [(block.id, block.size) for block in blocks])


def _contents(session: Session, blocks: list[Block]) -> Iterator[Bytes]:
    spans: list[Span] = []
    size = 0
    for block in blocks:
        for start in range(0, block.size, _READ_BYTES):
            spans.append(Span(block, start, min(start + _READ_BYTES, block.size)))
            size += spans[-1].stop - start
            if size >= _READ_BYTES or len(spans) == _READ_SPANS:
                yield from session.backend.read(spans)
                spans, size = [], 0
    yield from session.backend.read(spans) if spans else ()


def _read_manifest(folder: Path) -> _Manifest:
    if not exists(folder):
        raise FileNotFoundError(f"{folder} holds no checkpoint of a Tailrace queue: it has no {_MANIFEST}")
    with reading(file := folder / _MANIFEST):
        require_format(file, FORMAT)
        return msgspec.json.decode(file.read_bytes(), type=_Manifest)
