"""How long the report of a 10,000-step run takes to write, and to open in Chromium.

    python tests/sealed.py python benchmarks/report.py RUN_DIR

The logs are those of a real run, such as the demo's, repeated until they are that long. The time is taken twice: as a
reader has it, and under Playwright, whose debugger makes V8 parse the charting library three times more.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from msgspec.json import Encoder
from msgspec.structs import replace

from tailrace.rundir.directory import RunDirectory

sys.path.append(str(Path(__file__).parents[1]))
from tests import browser

STEPS, TARGET_S, SETTLE_S = 10_000, 2.0, 3.0
SCREEN = {"width": 1920, "height": 1080}


def stretch(short: RunDirectory, long: RunDirectory) -> None:
    lines, ledger, changes = [line for line in short.metrics() if line["step"]], short.ledger(), short.changes()
    long.describe(short.about())
    long.settings_file.write_bytes(short.settings_file.read_bytes())
    long.samples.mkdir()
    for step in range(1, STEPS + 1):
        lap, place = divmod(step - 1, len(lines))
        line = lines[place]
        long.add_metrics({**line, "step": step, "time_s": lap * lines[-1]["time_s"] + line["time_s"]})
        long.add_to_ledger([replace(entry, step=step) for entry in ledger if entry.step == line["step"]])
        for file in short.samples.glob(f"*-{int(line['step']):06d}.jsonl"):
            (long.samples / f"{file.stem.partition('-')[0]}-{step:06d}.jsonl").symlink_to(file)
    laps = [lap * changes[-1].time_s for lap in range(-(-STEPS // len(lines)))]
    repeated = [replace(change, time_s=start + change.time_s) for start in laps for change in changes]
    long.timeline_file.write_bytes(Encoder().encode_lines(repeated))


def as_a_reader(file: Path) -> float:
    """Seconds until every chart on the first screen is drawn, in a new browser that has finished starting."""

    def call(method: str, session: dict[str, str], **params: object) -> Any:
        process.stdin.write(json.dumps({"id": 1, "method": method, "params": params, **session}) + "\0")
        process.stdin.flush()
        while "id" not in (reply := json.loads("".join(iter(lambda: process.stdout.read(1), "\0")))):
            pass
        return reply["result"]

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = ["--headless", "--no-sandbox", "--remote-debugging-pipe", f"--user-data-dir={profile}", *browser.QUIET]
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", browser.PROGRAM, *flags, "about:blank"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            tab = call("Target.attachToTarget", {}, flatten=True, **call("Target.createTarget", {}, url="about:blank"))
            call("Emulation.setDeviceMetricsOverride", tab, **SCREEN, deviceScaleFactor=1, mobile=False)
            time.sleep(SETTLE_S)
            began = time.monotonic()
            call("Page.navigate", tab, url=file.as_uri())
            drawn = f"!!document.querySelector('.chart .main-svg') && ({browser.DRAWN})()"
            while not call("Runtime.evaluate", tab, expression=drawn)["result"]["value"]:
                time.sleep(0.02)
            return time.monotonic() - began


def under_playwright(file: Path) -> float:
    with browser.chromium() as chromium:
        page = chromium.new_page(viewport=SCREEN)
        time.sleep(SETTLE_S)
        began = time.monotonic()
        page.goto(file.as_uri())
        page.wait_for_function(browser.DRAWN)
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir")
    short = RunDirectory(parser.parse_args().run_dir)
    with tempfile.TemporaryDirectory() as folder:
        stretch(short, long := RunDirectory(folder))
        began = time.monotonic()
        subprocess.run([sys.executable, "-m", "tailrace", "report", folder], check=True, stdout=subprocess.DEVNULL)
        written_s, file = time.monotonic() - began, long.path / "report.html"
        print(f"{STEPS:,} steps and {len(long.changes()):,} changes of state")
        print(f"written in {written_s:.1f} s, {file.stat().st_size / 1e6:.1f} MB")
        for way in (as_a_reader, under_playwright):
            seconds = [way(file) for _ in range(5)]
            figures = f"{statistics.median(seconds):.2f} s, and at worst {max(seconds):.2f} s"
            print(f"{way.__name__.replace('_', ' ')}, it opens in {figures}; target {TARGET_S:g} s")


if __name__ == "__main__":
    main()
