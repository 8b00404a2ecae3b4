import pytest

from tests.queue.storm import check, storm


@pytest.mark.slow
def test_every_row_is_acknowledged_once_while_consumers_are_killed():
    report = storm(clients=24, rows=4000, lease_s=1.5, capacity="2MiB", kill_every=100)
    check(report)
    assert report.kills > 30 and report.stats["leases"]["expired"] > 0
