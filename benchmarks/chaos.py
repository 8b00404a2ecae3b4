"""A run of a tiny model under faults of every role: kills, freezes, hangs, exceptions, SIGHUP and a full disk.

    python benchmarks/chaos.py [--faults N] [--seed N] [--shards N]

It has two replicas, two rollout workers, a teacher and a reference. Each replica has `--shards` trainers, and there are
as many storage and reward workers. Its reward takes 0.4 s, so that the run outlasts the faults. The run directory is on
a tmpfs of its own, which needs root or `unshare --map-root-user --mount`.
"""

import argparse
import contextlib
import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness import machine

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import disks, tiny
from tests.run import chaos
from tests.run.harness import Run

TARGET_S = 5.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--shards", type=int, default=1)
    arguments = parser.parse_args()

    shared_memory, faults = set(Path("/dev/shm").iterdir()), chaos.plan(arguments.faults, arguments.seed)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        disk = stack.enter_context(disks.mounted(folder / "disk", 512 << 20))
        run = stack.enter_context(contextlib.closing(Run(folder, tiny.save(folder / "model"))))
        run.move_to(disk)
        try:
            report = chaos.chaos(run, faults, arguments.seed, arguments.shards)
            chaos.check(run, report)
        except Exception:
            print((folder / "output.txt").read_text()[-20_000:])
            raise
    assert set(Path("/dev/shm").iterdir()) <= shared_memory
    print(machine())
    print(f"{report.rows:,} prompts trained once each, within the staleness bound, with nothing left behind")
    print(", ".join(f"{count} {fate}" for fate, count in Counter(fate for _, fate in faults).items()))
    for (target, fate), pauses in sorted(report.pauses.items()):
        has_target = fate == chaos.KILL and target in [*chaos.WITH_PEER, "saving trainer"]
        goal = f"  target {TARGET_S:g} s" if has_target else ""
        print(f"{fate:<9} {target:<15} {len(pauses)} times, longest pause {max(pauses):4.1f} s{goal}")


if __name__ == "__main__":
    main()
