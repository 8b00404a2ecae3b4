import io
import logging
import os
import subprocess
import sys

import pytest
from rich.console import Console

from tailrace.observe.terminal import TerminalView

STEP = {
    "step": 3,
    "step_time_s": 10.0,
    "reward/mean": 0.5,
    "tokens_per_s": 1234.0,
    "staleness/max": 1,
    "idle/trainer": 0.1,
    "idle/rollout": 0.25,
}
FIGURES = "reward 0.500  1,234 tokens/s  staleness 1  trainer idle 10%  rollout idle 25%"


def show(terminal):
    console = Console(file=io.StringIO(), force_terminal=terminal, width=100, _environ={"TERM": "xterm"})
    with TerminalView(console) as view:
        view.begin(2, 10)
        view.step(STEP)
        view.refresh({"trainer 0": "training step 4"})
        view.validation(3, {"val/score": 0.75, "val/prompts": 8})
        logging.getLogger("tailrace.rewards").warning("[red]\x1b[2J:smile:")
    return console.file.getvalue()


def test_plain_lines_when_not_on_a_terminal():
    assert show(terminal=False).splitlines() == [
        f"step 3/10  {FIGURES}  ETA 0:01:10",
        "validation at step 3: score 0.750 on 8 prompts",
        "warning: [red]\\x1b[2J:smile:",
    ]


def test_a_live_panel_on_a_terminal():
    output = show(terminal=True)
    assert [part for part in ("step 3/10", "━", "ETA 0:01:10", FIGURES, "training step 4") if part not in output] == []
    assert "\x1b[2J" not in output


def test_the_validation_line_says_how_many_had_no_score(capsys):
    TerminalView().validation(3, {"val/score": 0.1, "val/prompts": 10, "val/missing": 8})
    assert "score 0.100 on 10 prompts; 8 responses had no score" in capsys.readouterr().out


SHOW = f"""
import os, sys
from tailrace.observe.terminal import TerminalView

with TerminalView() as view:
    print("ready", file=sys.stderr, flush=True)
    sys.stdin.read()
    view.begin(2, 10)
    view.step({STEP})
    view.say("lost " * 10_000)
    view.say("lost")
    if len(sys.argv) > 1:
        os.dup2(os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT), 1)
    view.say("back")
"""


def status_when_writing_to(output, *arguments, meanwhile=lambda: None):
    command, pipes = [sys.executable, "-c", SHOW, *arguments], {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = os.environ | {"TERM": "xterm", "PYTHONUNBUFFERED": ""}
    with subprocess.Popen(command, stdout=output, env=environment, **pipes) as process:
        os.close(output)
        assert process.stderr.readline() == b"ready\n"
        meanwhile()
        assert process.communicate()[1] == b""
    return process.returncode


@pytest.mark.parametrize("connect", [os.openpty, os.pipe])
def test_a_reader_that_has_gone_does_not_fail_the_run(connect):
    reader, writer = connect()
    assert status_when_writing_to(writer, meanwhile=lambda: os.close(reader)) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_loses_lines_only_while_it_is_full(tmp_path):
    assert status_when_writing_to(os.open("/dev/full", os.O_WRONLY)) == 0
    assert status_when_writing_to(os.open("/dev/full", os.O_WRONLY), tmp_path / "log") == 0
    assert (tmp_path / "log").read_text() == "back\n"
