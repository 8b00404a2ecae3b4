"""Telling one model from another without reading all of its weights."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

SAMPLES, SAMPLE_BYTES = 1024, 1 << 14


def samples(path: Path) -> Iterator[bytes]:
    """Yields evenly spaced parts of a file, 16 MiB in all, or the whole of a smaller one."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for place in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
            file.seek(place)
            yield file.read(SAMPLE_BYTES)


def identify_model(folder: Path) -> str:
    """Return the hash by which a checkpoint knows the model that its run began with."""
    digest = hashlib.sha256()
    files = [*folder.glob("model*.safetensors"), *folder.glob("config.json"), *folder.glob("tokenizer.json")]
    for path in sorted(files):
        for sample in samples(path):
            digest.update(sample)
    return digest.hexdigest()
