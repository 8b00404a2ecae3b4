"""The page. As a file it holds its scripts, its charting library and its data."""

import base64
import hashlib
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2
import msgspec
import xxhash
from plotly.offline import get_plotlyjs

from tailrace.errors import InputError
from tailrace.report.excerpt import MOST_BYTES, excerpts
from tailrace.report.overview import Overview
from tailrace.report.search import MOST_COLUMNS, PAGE
from tailrace.rundir.directory import RunDirectory

_PARTS = files(__package__) / "page"
_SCRIPTS = (
    *("text.js", "address.js", "tables.js", "charts.js", "timeline.js", "conversation.js", "response.js"),
    *("search.js", "results.js", "explorer.js", "comparison.js", "main.js"),
)


def served_page(names: Sequence[str], overview: msgspec.Raw, tag: str) -> bytes:
    """Render a page that asks its server for the charting library, for responses and for news."""
    return _render(names, {"overview": overview, "tag": tag}, live=True)


def standalone_page(runs: dict[str, RunDirectory]) -> bytes:
    overview, kept = Overview.of(runs), []
    disputed = overview.comparison.disputed if overview.comparison else []
    for place, (run, summary) in enumerate(zip(runs.values(), overview.runs, strict=True)):
        views = [finding.view for finding in summary.findings if finding.view]
        rows = {row for prompt in disputed if (row := prompt.rows[place]) is not None}
        kept.append(excerpts(run.samples, MOST_BYTES // len(runs), views, rows))
    return _render(list(runs), {"overview": overview, "excerpts": kept}, live=False)


def write_report(runs: dict[str, RunDirectory], output: Path | None) -> Path:
    file, page = (output or _usual_file(runs)).expanduser(), standalone_page(runs)
    try:
        file.write_bytes(page)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}. Name another file with --output.") from None
    return file


def _usual_file(runs: dict[str, RunDirectory]) -> Path:
    """A comparison is named after the other runs, so that it replaces neither the first's report nor another one."""
    first, *others = (run.path for run in runs.values())
    if not others:
        return first / "report.html"
    names = re.sub(r"[^\w.-]+", "-", "-".join(path.name for path in others))[:50]
    if len(others) > 1 or others[0] != first.parent / names:  # The name alone does not say which runs they are.
        names += "-" + xxhash.xxh32_hexdigest(b"\0".join(map(bytes, others)))
    return first / f"report-vs-{names}.html"


def _render(names: Sequence[str], data: dict[str, object], *, live: bool) -> bytes:
    scripts = ["\n".join(map(_part, _SCRIPTS))]
    if not live:
        scripts.append(get_plotlyjs())
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_function"] = lambda data, **_: msgspec.json.encode(data).decode()
    page = environment.from_string(_part("page.html")).render(
        title=", ".join(names),
        data={**data, "limits": {"page": PAGE, "columns": MOST_COLUMNS}},
        style=_part("page.css"),
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
        live=live,
        several=len(names) > 1,
    )
    return page.encode()


def _part(name: str) -> str:
    return (_PARTS / name).read_text(encoding="utf-8")
