"""Download a data set from the Hugging Face hub, into the hub's usual cache."""

import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from tailrace.data.files import format_of
from tailrace.errors import InputError

SCHEME = "hf://"
# The hub keeps a Parquet copy of a data set on this branch, as CONFIG/SPLIT/0000.parquet and so on.
CONVERTED = "refs/convert/parquet"
ADDRESS = re.compile(r"hf://(?:datasets/)?+(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<path>.+?)/?")


def download(address: str) -> list[tuple[str, Path]]:
    """The name and local path of each file of hf://OWNER/NAME/[CONFIG/]SPLIT or hf://OWNER/NAME[@REVISION]/FILE."""
    from huggingface_hub import HfApi  # slow to import, and most runs read local files

    repo, revision, pattern = _parse(address)
    api = HfApi()
    try:
        root = Path(str(api.snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=pattern)))
        cached = (path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
        if names := sorted(name for name in cached if fnmatchcase(name, pattern)):
            return [(f"{address} ({name})", root / name) for name in names]
        offered = api.list_repo_files(repo, repo_type="dataset", revision=revision)
    except Exception as error:  # the HTTP client's errors share no base class with the hub's own
        raise InputError(f"{address}: cannot download revision {revision} of {repo}: {error}") from error

    if revision != CONVERTED:
        raise InputError(f"{address}: no such file; the repository has {', '.join(offered[:20])}")
    splits = sorted({str(PurePosixPath(name).parent) for name in offered if name.endswith(".parquet")})
    raise InputError(
        f"{address}: no such split; the hub has {', '.join(splits) or 'none'}. "
        f"To read the repository's own files, write {SCHEME}{repo}/FILE"
    )


def _parse(address: str) -> tuple[str, str, str]:
    """The repository, the revision and the pattern of file names that an address stands for."""
    if match := ADDRESS.fullmatch(address):
        repo, revision, path = match.groups()
        if format_of(Path(path)):
            return repo, revision or "main", path
        if revision is None:
            return repo, CONVERTED, f"{path}/*.parquet" if "/" in path else f"default/{path}/*.parquet"
    raise InputError(f"{address}: write hf://OWNER/NAME/[CONFIG/]SPLIT or hf://OWNER/NAME[@REVISION]/FILE")
