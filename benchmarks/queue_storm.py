"""256 client processes move 100,000 rows through one queue, while consumers are killed at random.

python benchmarks/queue_storm.py
"""

import sys
import time
from pathlib import Path

from harness import machine

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.queue.storm import check, storm


def main() -> None:
    began = time.monotonic()
    report = storm(clients=256, rows=100_000, lease_s=5, capacity="32MiB", kill_every=250)
    check(report)
    leases = report.stats["leases"]
    print(machine("tensordict"))
    print(f"{leases['acknowledged']:,} rows acknowledged once each, intact, in {time.monotonic() - began:.0f} s")
    print(f"{report.kills} consumers killed; {leases['expired']:,} rows delivered again")
    for name, sizes in zip(("server's own", "storage's"), zip(*report.server_bytes, strict=True), strict=True):
        print(f"The {name} memory at each tenth, MB:", *(f"{size / 1e6:.0f}" for size in sizes))


if __name__ == "__main__":
    main()
