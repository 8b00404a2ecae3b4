"""What the built-in scorers cost: on ordinary numeric answers, and on responses made to hold them up.

    python benchmarks/scorers.py [--against OTHER_CHECKOUT]

Ordinary answers are timed in CPU seconds, in this checkout and in the other one. The rest is timed by the clock, from
a thread, since that is what the time limit promises. The status is 1 if a scorer takes over twice as long as in the
other checkout, or a hostile response passes the limit or is scored as right.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "src"
SLACK_S = 0.5  # for searching the text, and for replacing the process that was killed
MEGABYTE = 2**20

WORKING = "The shop packs 12 boxes with 104 pens in each, so it has 12 * 104 = 1,248 pens. It sells 14 for $2.50.\n" * 4
ENDINGS = {
    "gsm8k": "#### {}",
    "math_dapo": "Answer: {}",
    "boxed": "So $\\boxed{{{}}}$ are left.",
    "numeric": "So {} pens are left.",
    "exact": "Answer: {}",
    "default": "So {} pens are left.",
}
FORMULAS = {
    "a tower of powers": "9^{9^{9^{9}}}",
    "a huge exponent": "10^{10^{12}}",
    "a factorial": "(10^{12})!",
    "a huge polynomial": "(x+y+1)^{99999}",
    "deep nesting": "(" * 900 + "2" + ")" * 900,
    "nested fractions": "\\frac{1}{" * 190 + "2" + "}" * 190,
}
PIECES = [
    *"9 {}$#*\n(",
    *["1,000,", "1/", "1^", "1 ", "\\(", "\\[", "$$ ", "\\boxed{", "\\boxed{1},", "\\text{", "\\text{a}", "\\frac{"],
    *["answer ", "Answer:", "#### 1. A\n", "<think>", "</think>", "<answer>", "x=", "a b ", "\\$"],
]


def time_ordinary() -> dict[str, float]:
    """Microseconds of CPU for each response, half of which are right: the best of five rounds."""
    scorers = importlib.import_module("tailrace.rewards.builtin").SCORERS
    found = {}
    for name, ending in ENDINGS.items():
        responses = [WORKING + ending.format(answer) for answer in ("1234", "1,234", "1235", "12.5")] * 100
        rounds = []
        for _ in range(5):
            start = time.process_time()
            for response in responses:
                scorers[name](response, "1234")
            rounds.append(time.process_time() - start)
        found[name] = min(rounds) / len(responses) * 1e6
    return found


def ordinary_in(source: Path) -> dict[str, float]:
    command = [sys.executable, __file__, "--ordinary"]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)}))


def compare_ordinary(other: Path | None) -> bool:
    ours = ordinary_in(SOURCE)
    theirs = ordinary_in(other / "src") if other else {}
    for name, cost in ours.items():
        beside = f", against {theirs[name]:.0f}: {cost / theirs[name]:.2f} times" if theirs else ""
        print(f"{name}: {cost:.0f} microseconds{beside}")
    return all(ours[name] <= 2 * cost for name, cost in theirs.items())


def check_hostile() -> bool:
    sys.path.insert(0, str(SOURCE))
    from tailrace.rewards.algebra import TIME_LIMIT_S
    from tailrace.rewards.builtin import SCORERS
    from tailrace.rewards.function import to_score

    def timed(name: str, response: str, truth: str) -> tuple[float, bool]:
        start = time.monotonic()
        right = to_score(SCORERS[name](response, truth)).extras["acc"] == 1
        return time.monotonic() - start, right

    first, _ = timed("boxed", r"\boxed{1+x}", "x+1")
    second, _ = timed("boxed", r"\boxed{(x+1)^2}", "x^2+2x+1")
    print(f"the first formula, with the import: {first:.2f} s; the next: {second:.3f} s")
    results = []
    for what, formula in FORMULAS.items():
        results.append(timed("default", f"\\boxed{{{formula}}}", "x+7" if "x" in formula else "7"))
        print(f"{what}: {results[-1][0]:.2f} s")
    floods = []
    for piece in PIECES:
        flood = piece * (4 * MEGABYTE // len(piece))
        for response in (flood, f"Answer: {flood}", f"#### {flood}", f"\\boxed{{{flood}}}"):
            floods += [(*timed(name, response, "7"), name, piece) for name in ENDINGS]
            floods.append((*timed("default", response, "x, 7"), "default", piece))
    seconds, _, name, piece = max(floods)
    print(f"the slowest of {len(floods)} responses of 4 MB: {seconds:.2f} s, for {name} on {piece!r} repeated")
    return all(seconds <= TIME_LIMIT_S + SLACK_S and not right for seconds, right, *_ in [*results, *floods])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, help="another checkout, to compare ordinary answers with")
    parser.add_argument("--ordinary", action="store_true", help="print only those times, as JSON")
    arguments = parser.parse_args()
    if arguments.ordinary:
        print(json.dumps(time_ordinary()))
        return
    fast = compare_ordinary(arguments.against)
    with ThreadPoolExecutor(1) as thread:
        bounded = thread.submit(check_hostile).result()
    sys.exit(0 if fast and bounded else 1)


if __name__ == "__main__":
    main()
