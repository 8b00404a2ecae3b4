"""What the sandbox adds to scoring a response.

    python benchmarks/sandbox.py [--responses 30]

The programs take no time of their own, so all that is measured is overhead: starting the sandbox and Python in it,
running the tests, and ending it. The status is 1 if the median for a response with three tests is over 100 ms.
"""

import argparse
import statistics
import sys
import time
from typing import Any

from tailrace.rewards import code
from tailrace.rewards.code_runner import runner
from tailrace.usercode.sandbox import Sandbox

LIMIT_MS = 100
FUNCTION = "```python\ndef double(n):\n    return 2 * n\n```"
SCRIPT = "```python\nprint(2 * int(input()))\n```"


def cases(tests: int) -> dict[str, tuple[str, Any]]:
    numbers = range(tests)
    doubled = [2 * n for n in numbers]
    return {
        "assertions": (FUNCTION, [f"assert double({n}) == {2 * n}" for n in numbers]),
        "calls": (FUNCTION, {"fn_name": "double", "inputs": [[n] for n in numbers], "outputs": doubled}),
        "standard input": (SCRIPT, {"inputs": list(map(str, numbers)), "outputs": list(map(str, doubled))}),
    }


def median_ms(sandbox: Sandbox, response: str, truth: Any, responses: int) -> float:
    runner.sandbox = sandbox
    times = []
    for _ in range(responses):
        began = time.perf_counter()
        score = code(response, truth)
        times.append(1000 * (time.perf_counter() - began))
        assert score == 1
    return statistics.median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--responses", type=int, default=30)
    responses = parser.parse_args().responses
    print(f"{'median ms':16}{'3 tests':>10}{'not isolated':>14}{'each further test':>19}")
    worst = 0.0
    for name, case in cases(3).items():
        isolated = median_ms(Sandbox(), *case, responses)
        bare = median_ms(Sandbox(isolation="none"), *case, responses)
        further = (median_ms(Sandbox(), *cases(103)[name], max(1, responses // 10)) - isolated) / 100
        print(f"{name:16}{isolated:10.0f}{bare:14.0f}{further:19.1f}")
        worst = max(worst, isolated)
    return int(worst > LIMIT_MS)


if __name__ == "__main__":
    sys.exit(main())
