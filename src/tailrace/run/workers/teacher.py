"""The teacher worker: it adds a frozen model's log-probabilities to each row, while rollout and training go on."""

from queue import SimpleQueue

from tailrace.observe.samples import Sample
from tailrace.run.plan import Plan
from tailrace.run.rows import RESPONSES, Leases, Row, as_group, connect, route_field, teacher_fields
from tailrace.run.workers.link import Link
from tailrace.run.workers.models import load_teacher
from tailrace.trainer.teacher import Teacher


def work(plan: Plan, rank: int, link: Link) -> None:
    distill, number = plan.settings.distill, rank % len(plan.teachers)
    teacher = load_teacher(plan, plan.teachers[number])
    leases = Leases(connect(plan.queue_address), f"teacher {number}", [*RESPONSES, route_field(number)], link.name)
    follow(teacher, leases, teacher_fields(plan.settings), distill.top_k if distill.uses_top_k else 0, link)


def follow(teacher: Teacher, leases: Leases, fields: list[str], top_k: int, link: Link) -> None:
    """One group at a time, so that its result never depends on what else has arrived."""
    arrived: SimpleQueue[list[Row]] = SimpleQueue()
    leases.deliver_to(arrived.put, lambda: 1, batches=2)
    link.follow_layers(teacher.model.model.layers)
    while True:
        if arrived.empty():
            link.doing("idle", "waiting for answers")
        for row in link.take(arrived):
            link.doing("scoring", "scoring tokens")
            scores = teacher.score(as_group(row.fields, row.decode("sample", Sample)), top_k)
            leases.finish(row, dict(zip(fields, scores, strict=True)))
