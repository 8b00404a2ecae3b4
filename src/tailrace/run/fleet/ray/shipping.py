"""The user's own code on a node that may not have it."""

import contextlib
import dataclasses
import hashlib
import pickle
import sys
import tempfile
from pathlib import Path

from tailrace.usercode.snapshot import Snapshot


def unpack(code: Snapshot) -> Snapshot:
    """Puts the code's folders on this node and on `sys.path`, and returns the snapshot with this node's paths."""
    sources, here = {}, {}
    for root, inode in sorted(code.roots.items()):
        content = {path.relative_to(root): text for path, text in code.sources.items() if path.is_relative_to(root)}
        here[root] = root if _is_here(root, inode, content) else _copy(content)
        sources.update({here[root] / name: text for name, text in content.items()})
        # A copy goes first, since the node may have an older one of its own.
        sys.path.insert(len(sys.path) if here[root] == root else 0, str(here[root]))
    return dataclasses.replace(
        code,
        sources=sources,
        roots={here[root]: inode for root, inode in code.roots.items()},
        files={given: here[file.parent] / file.name for given, file in code.files.items()},
    )


def _is_here(folder: Path, inode: int, content: dict[Path, bytes]) -> bool:
    """A node uses the folder itself, even if it has been edited since, or its equal: data may lie beside the code."""
    with contextlib.suppress(OSError):
        return folder.stat().st_ino == inode or all((folder / n).read_bytes() == text for n, text in content.items())
    return False


def _copy(content: dict[Path, bytes]) -> Path:
    copy = Path.home() / ".cache/tailrace/code" / hashlib.sha256(pickle.dumps(sorted(content.items()))).hexdigest()[:32]
    copy.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=copy.parent) as draft:
        for name, text in content.items():
            (file := Path(draft, "code", name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text)
        with contextlib.suppress(OSError):  # another worker has made it
            Path(draft, "code").rename(copy)
    return copy
