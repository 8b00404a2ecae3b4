"""A teacher or the reference: a model that does not change, and adds its log-probabilities to each row."""

from queue import SimpleQueue

from tailrace.run.plan import Plan
from tailrace.run.rows import Row, connect, route_field
from tailrace.run.stages import roles
from tailrace.run.workers.leases import Leases
from tailrace.run.workers.link import Link
from tailrace.run.workers.models import load_frozen


def work(plan: Plan, rank: int, link: Link) -> None:
    """It takes one group at a time, so that a result never depends on what else has arrived."""
    role, distill = roles(plan.settings)[plan.role], plan.settings.distill
    number, task, needs, top_k = None, plan.role, role.needs, 0
    if plan.role == "teacher":  # the ranks take turns at the teachers, and each has only its own data sources
        number = rank % len(plan.teachers)
        task, needs = f"teacher {number}", (*needs, route_field(number))
        top_k = distill.top_k if distill.uses_top_k else 0
    frozen = load_frozen(plan, number)
    link.follow_layers(frozen.model.tower_layers + frozen.model.layers)

    arrived: SimpleQueue[list[Row]] = SimpleQueue()
    leases = Leases(connect(plan.queue_address), task, needs, link.name)
    leases.deliver_to(arrived.put, lambda: 1, batches=2)
    while True:
        if arrived.empty():
            link.doing("idle", "waiting for responses")
        for row in link.take(arrived):
            link.doing("scoring", "scoring tokens")
            scores = frozen.score(row.group(), top_k)
            leases.finish(row, dict(zip(role.adds, scores, strict=True)))
