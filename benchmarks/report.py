"""How long the report of 10,000 steps and 1,000,000 logged responses takes to open in Chromium, and to search.

    python tests/sealed.py python benchmarks/report.py RUN_DIR [--characters 600] [--keep FOLDER]

The metrics, the ledger and the timeline are those of a real run, such as the demo's, repeated until they are that long.
The responses are pieces of this project's manual, so that a search meets English. Every step has a file of its own.
The browser is driven with no debugger attached, since one makes V8 parse the charting library three times more.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from msgspec.json import Encoder
from msgspec.structs import replace

from tailrace.rundir.directory import RunDirectory
from tailrace.rundir.samples import Sample, SampleResponse

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
from tests import browser  # noqa: E402

STEPS, GROUPS, GROUP_SIZE = 10_000, 10, 10
TARGET_S, SETTLE_S = 2.0, 3.0
SCREEN = {"width": 1920, "height": 1080}
VIEWS = [
    "find=the",
    "find=checkpoint",
    "find=skip+the+tests",
    "find=worker&sort=-reward",
    "find=tensor&in=prompts",
    "sort=-reward",
    "sort=-tokens&only=truncated",
    "prompt=17",
    "steps=5000",
]
LISTED = "shown.key === wantedKey() && shown.found != null"
COMPLETE = f"{LISTED} && shown.found.complete"
OPENED = f"!!document.querySelector('.chart .main-svg') && ({browser.DRAWN})() && {LISTED}"


def stretch(short: RunDirectory, long: RunDirectory) -> None:
    lines, ledger, changes = [line for line in short.metrics() if line["step"]], short.ledger(), short.changes()
    long.describe(short.about())
    long.settings_file.write_bytes(short.settings_file.read_bytes())
    for step in range(1, STEPS + 1):
        lap, place = divmod(step - 1, len(lines))
        line = lines[place]
        long.add_metrics({**line, "step": step, "time_s": lap * lines[-1]["time_s"] + line["time_s"]})
        long.add_to_ledger([replace(entry, step=step) for entry in ledger if entry.step == line["step"]])
    laps = [lap * changes[-1].time_s for lap in range(-(-STEPS // len(lines)))]
    repeated = [replace(change, time_s=start + change.time_s) for start in laps for change in changes]
    long.timeline_file.write_bytes(Encoder().encode_lines(repeated))


def write_responses(run: RunDirectory, characters: int) -> None:
    prose = "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
    choose = random.Random(0)

    def passage(length: int) -> str:
        start = int(choose.random() * (len(prose) - length))
        return prose[start : start + length]

    def response(version: int) -> SampleResponse:
        text, reward = passage(int(characters * (0.25 + 1.5 * choose.random()))), choose.random()
        tokens, extras = len(text) // 4, {"acc": float(reward > 0.5)}
        truncated = len(text) > 1.7 * characters
        return SampleResponse(
            text, tokens, truncated, [(version, tokens)], reward, extras, spans=[(version, len(text))]
        )

    prompts = [passage(250) for _ in range(7_500)]
    for step in range(1, STEPS + 1):
        rows = choose.sample(range(len(prompts)), GROUPS)
        groups = [Sample(row, "prose", prompts[row], "", [response(step) for _ in range(GROUP_SIZE)]) for row in rows]
        run.write_samples("step", step, groups)


class Tab:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process, self._session = process, {}
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        self._call("Emulation.setDeviceMetricsOverride", **SCREEN, deviceScaleFactor=1, mobile=False)

    def seconds_to(self, address: str, condition: str) -> float:
        began = time.monotonic()
        self._call("Page.navigate", url=address)
        self.wait_for(condition)
        return time.monotonic() - began

    def wait_for(self, condition: str) -> None:
        deadline = time.monotonic() + 120
        while self.value(condition) is not True:
            if time.monotonic() > deadline:
                raise TimeoutError(condition)
            time.sleep(0.02)

    def value(self, expression: str) -> Any:
        return self._call("Runtime.evaluate", expression=expression)["result"].get("value")

    def _call(self, method: str, **params: object) -> Any:
        self._process.stdin.write(json.dumps({"id": 1, "method": method, "params": params, **self._session}) + "\0")
        self._process.stdin.flush()
        while "id" not in (reply := json.loads("".join(iter(lambda: self._process.stdout.read(1), "\0")))):
            pass
        return reply["result"]


@contextmanager
def new_browser() -> Iterator[Tab]:
    """Start one with an empty cache, and let it finish starting."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = ["--headless", "--no-sandbox", "--remote-debugging-pipe", f"--user-data-dir={profile}", *browser.QUIET]
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", browser.PROGRAM, *flags, "about:blank"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            tab = Tab(process)
            time.sleep(SETTLE_S)
            yield tab


def opening(address: str, repeats: int) -> str:
    seconds = []
    for _ in range(repeats):
        with new_browser() as tab:
            seconds.append(tab.seconds_to(address, OPENED))
    return f"opens in {statistics.median(seconds):.2f} s, and at worst {max(seconds):.2f} s"


def measure_served(command: list[str], repeats: int) -> None:
    with new_browser() as tab, subprocess.Popen([*command, "--serve"], stdout=subprocess.PIPE, text=True) as server:
        try:
            began = time.monotonic()
            address = server.stdout.readline().strip()
            print(f"the server prints its address after {time.monotonic() - began:.2f} s")
            began = time.monotonic()
            print(f"opened at that instant, the page opens in {tab.seconds_to(address, OPENED):.2f} s")
            partial_s = tab.seconds_to(f"{address}#find=queue", LISTED)
            searched = tab.value("shown.found.contents.responses")
            print(f"a search then answers in {partial_s:.2f} s, from {searched:,} responses")
            tab.wait_for(COMPLETE)
            print(f"it has all {tab.value('shown.found.contents.responses'):,} after {time.monotonic() - began:.1f} s")
            print("from then on:")
            for view in VIEWS:
                seconds = tab.seconds_to(f"{address}#{view}", f"location.hash === '#{view}' && {COMPLETE}")
                print(f"  {view:<30}{seconds:.2f} s{tab.value('shown.found.total'):>11,} responses")
            tab.seconds_to("about:blank", "true")
            print(f"  the page {opening(address, repeats)}")
            memory = psutil.Process(server.pid).memory_info()
            print(f"  the server has {(memory.rss - memory.shared) / 1e6:.0f} MB of memory, beside mapped files")
        finally:
            server.terminate()


def measure_file(command: list[str], run: RunDirectory, repeats: int) -> None:
    began = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    written_s, file = time.monotonic() - began, run.path / "report.html"
    print(f"as a file of {file.stat().st_size / 1e6:.1f} MB it is written in {written_s:.1f} s")
    print(f"the file {opening(file.as_uri(), repeats)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir")
    parser.add_argument("--characters", type=int, default=600, help="the mean length of a response")
    parser.add_argument("--keep", help="a folder for the long run, which is used again if it has one")
    parser.add_argument("--repeats", type=int, default=5, help="how often a page is opened")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = RunDirectory(arguments.keep or folder)
        if not run.samples.exists():
            run.path.mkdir(parents=True, exist_ok=True)
            stretch(RunDirectory(arguments.run_dir), run)
            write_responses(run, arguments.characters)
        size = sum(file.stat().st_size for file in run.samples.iterdir())
        print(f"{STEPS:,} steps, {size / 1e6:,.0f} MB in samples/; the target is {TARGET_S:g} s to open and to search")
        command = [sys.executable, "-m", "tailrace", "report", str(run.path)]
        measure_served(command, arguments.repeats)
        measure_file(command, run, arguments.repeats)


if __name__ == "__main__":
    main()
