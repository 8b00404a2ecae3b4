"""A reward function's key, through a run that fails, a resume and a report."""

import zlib

import pytest

import tailrace
from tailrace.report.html import write_report
from tailrace.report.summary import open_runs, summarise
from tailrace.rundir.directory import RunDirectory

KEY = "sk-Zq81xw7Lm20vTT93"
JUDGE = """
import pathlib, zlib

def score(solution_str, headers):
    if pathlib.Path(__file__).with_name("down").exists() or zlib.crc32(headers["X"].encode()) != CHECKSUM:
        raise ConnectionError(f"401 for {headers}")
    return len(solution_str) % 3
"""


def test_a_key_is_only_in_the_private_settings_and_a_resume_gets_it(run, capfd):
    (judge := run.folder / "judge.py").write_text(JUDGE.replace("CHECKSUM", str(zlib.crc32(KEY.encode()))))
    tailrace.train(*run.words, f"reward={judge}:score", f"reward.kwargs.headers.X={KEY}", "train.steps=1")
    (down := run.folder / "down").touch()
    with pytest.raises(tailrace.RunError, match="401 for") as failure:
        tailrace.train(run.dir / "config.yaml", "train.steps=2")
    summary = summarise("run", RunDirectory(run.dir))
    assert summary.status.startswith("failed at step 1 of 2: ")
    assert summary.findings[0].text == f"The run failed: {failure.value}"
    assert KEY not in (run.dir / "run.json").read_text()
    down.unlink()
    lines = tailrace.train(run.dir / "config.yaml", "train.steps=2", "algorithm=rloo")
    assert (lines[-1]["step"], lines[-1]["reward/errors"]) == (2, 0)
    write_report(open_runs([run.dir]), None)

    assert KEY not in "".join([str(failure.value), *capfd.readouterr()])
    holders = [file for file in run.dir.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
    assert {(file.name, file.stat().st_mode & 0o777) for file in holders} == {("config.yaml", 0o600)}
