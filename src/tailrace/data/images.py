"""Where a row's images are, and reading them. One that cannot be used raises ValueError. Nothing is ever fetched."""

import base64
import re
import stat
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import xxhash

from tailrace.data.cells import as_nested, is_blank
from tailrace.model.images import Size, check_length, checked_size

Reference = bytes | str
"""The bytes of an image file, or its path as the row has it."""

_SUFFIX = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic|svg)\s*$", re.IGNORECASE)
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://|data:(?=[\w.+-]*/|;|,)", re.IGNORECASE)
_JSON_LIST, _JSON_OBJECT = re.compile(r"""\s*\[\s*(["'{\]]|null)"""), re.compile(r"""\s*\{\s*["']""")
_PLACES = ("bytes", "image", "path", "url", "image_url")  # The hub's form has the file's old path beside its bytes.
_RESIZING = ("min_pixels", "max_pixels", "resized_height", "resized_width")


def references(value: Any, column: str) -> list[Reference]:
    """Return the images of a cell, which holds one or a list."""
    if isinstance(value, str) and _JSON_LIST.match(value):
        value = as_nested(value, column, list)
    elif isinstance(value, str) and _JSON_OBJECT.match(value):
        value = as_nested(value, column, dict)
    if not isinstance(value, list):
        return [] if (found := reference(value)) is None else [found]
    listed = [found for found in map(reference, value) if found is not None]
    if len(listed) < len(value):
        raise ValueError(f"an image in the list {column!r} is empty, or has none of the keys {', '.join(_PLACES)}")
    return listed


def reference(value: Any) -> Reference | None:
    """Return the image that a value, or a part of a message, holds or names. Return None if it is blank."""
    if is_blank(value):
        return None
    match value:
        case bytes():
            return value
        case str():
            return _from_text(value.strip())
        case {"bytes": str(text)} if text:
            return _from_base64(text)
        case dict() if not value or value.keys() & {*_PLACES, "type"}:
            if own := [key for key in _RESIZING if value.get(key) is not None]:
                raise ValueError(f"an image has a {own[0]} of its own: size them all with data.processor_options")
            return next((found for key in _PLACES if (found := reference(value.get(key))) is not None), None)
    raise ValueError(f"an image must be a path, bytes, or an object with 'path' or 'bytes', not {value!r:.80}")


def is_other_text(value: Any, folder: Path) -> bool:
    """Whether a cell of the column `image` is text that means something else, such as the name of a container."""
    if not isinstance(value, str) or is_blank(value):
        return isinstance(value, int | float) and not is_blank(value)
    if _SUFFIX.search(value) or any(form.match(value.strip()) for form in (_SCHEME, _JSON_LIST, _JSON_OBJECT)):
        return False
    try:
        return not (folder / value.strip()).is_file()
    except OSError:  # Too long for a name, so perhaps an image in Base64, which must not pass unnoticed.
        return False


def holds_image(value: Any, folder: Path) -> bool:
    """Whether a cell is certainly an image: its bytes, or the path of a file that exists."""
    try:
        return any(isinstance(each, bytes) or (folder / each).is_file() for each in references(value, "image"))
    except (ValueError, OSError):
        return False


def _from_text(text: str) -> Reference:
    if not (scheme := _SCHEME.match(text)):
        return text
    if scheme[1] is None:
        kind, _, content = text.partition(",")
        if not kind.lower().endswith(";base64"):
            raise ValueError(f"an image's data: URI must be in Base64, not {text!r:.60}")
        return _from_base64(content)
    if scheme[1].lower() == "file":
        return unquote(re.sub("^localhost/", "/", text[scheme.end() :]))
    raise ValueError(
        f"the image {text!r:.120} is a URL, and those are never fetched: download it, and give its path or its bytes"
    )


def _from_base64(text: str) -> bytes:
    try:
        check_length(len(text) * 3 // 4)
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise ValueError(f"an image in Base64 cannot be read: {error}") from None


class ImageFile(NamedTuple):
    data: bytes
    size: Size
    digest: bytes


class ImageReader:
    """It keeps no image, but knows each one again: it is decoded only once, and a file that changes is noticed."""

    def __init__(self) -> None:
        self._sizes: dict[bytes, Size] = {}  # by digest
        self._digests: dict[Path, bytes] = {}

    def read(self, images: list[Reference], folder: Path) -> list[ImageFile]:
        """A relative path starts from `folder`. Any thread may call it."""
        files = []
        for number, image in enumerate(images, 1):
            try:
                files.append(self._read(image, folder))
            except ValueError as error:
                name = f"the image {image!r:.200}" if isinstance(image, str) else f"its image {number}"
                raise ValueError(f"{name} {error}") from error
        return files

    def _read(self, image: Reference, folder: Path) -> ImageFile:
        if isinstance(image, bytes):
            data, digest = image, xxhash.xxh3_128_digest(image)
        else:
            path, data = _read_file(image, folder)
            digest = xxhash.xxh3_128_digest(data)
            if self._digests.setdefault(path, digest) != digest:
                raise ValueError("has changed since the run began")
        if digest not in self._sizes:
            self._sizes[digest] = checked_size(data)
        return ImageFile(data, self._sizes[digest], digest)


def _read_file(name: str, folder: Path) -> tuple[Path, bytes]:
    path = folder / name
    try:
        if not path.exists():  # It may have been written on Windows, or for a shell.
            path = folder / Path(name.replace("\\", "/")).expanduser()
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # A pipe or a device might never end.
            raise ValueError("is not a file")
        check_length(status.st_size)
        return path, path.read_bytes()
    except (OSError, RuntimeError) as error:
        where = "" if Path(name).is_absolute() else f" from {folder}, the folder of the data"
        raise ValueError(f"cannot be read{where}: {getattr(error, 'strerror', error)}") from error
