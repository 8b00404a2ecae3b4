"""Read a file into memory, by the format that its name gives, as rows that can be fetched in any order."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import xxhash

from tailrace.data.read_arrow import read_arrow, read_parquet
from tailrace.data.read_csv import read_csv
from tailrace.data.read_json import read_json
from tailrace.data.rows import Rows
from tailrace.errors import InputError

FORMATS = (".parquet", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zst": lambda content: pa.input_stream(pa.py_buffer(content), compression="zstd").read(),
}
NAMING = f"end in one of {', '.join(FORMATS)}, and perhaps then in one of {', '.join(_DECOMPRESSORS)}"


class File:
    """A file is read once, so its digest is that of its rows, and a later edit changes neither."""

    def __init__(self, name: str, path: Path, answer_key: str) -> None:
        self.name = name
        self.folder = path.absolute().parent
        try:
            if (suffix := format_of(path)) is None:
                path.stat()  # That it is missing is the better thing to say.
                raise ValueError(f"unknown format; the name must {NAMING}")
            content = path.read_bytes()
            self.digest = xxhash.xxh3_128_digest(content)
            if decompress := _DECOMPRESSORS.get(path.suffix.lower()):
                content = decompress(content)
            self.rows = _read(content, suffix, answer_key)
        except MemoryError as error:
            raise InputError(f"{name}: does not fit in memory") from error
        except OSError as error:
            raise InputError(f"{name}: cannot be read: {error.strerror or error}") from error
        except (EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{name}: cannot be decompressed: {error}") from error
        except (ValueError, pa.ArrowException) as error:
            raise InputError(f"{name}: {error}") from error


def without_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path


def format_of(path: Path) -> str | None:
    """Return the one of FORMATS that a file's name gives."""
    suffix = without_compression(path).suffix.lower()
    return suffix if suffix in FORMATS else None


def _read(content: bytes, suffix: str, answer_key: str) -> Rows:
    match suffix:
        case ".parquet":
            return read_parquet(content)
        case ".arrow":
            return read_arrow(content)
        case ".csv" | ".tsv":
            return read_csv(_lines(content), "\t" if suffix == ".tsv" else ",", answer_key)
    return read_json(_lines(content))


def _lines(content: bytes) -> Iterator[str]:
    try:
        content.decode()  # The wrapper below decodes in blocks, so its error would not say where.
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text; save the file as UTF-8") from error
    # Files that were joined have a byte-order mark wherever one of them began.
    return (line.removeprefix("\ufeff") for line in io.TextIOWrapper(io.BytesIO(content), encoding="utf-8"))
