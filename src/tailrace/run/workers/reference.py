"""The reference worker: a teacher whose model is the one that the run began with."""

from tailrace.run.plan import Plan
from tailrace.run.rows import RESPONSES, Leases, connect
from tailrace.run.workers.link import Link
from tailrace.run.workers.models import load_teacher
from tailrace.run.workers.teacher import follow


def work(plan: Plan, rank: int, link: Link) -> None:
    reference = load_teacher(plan, plan.model_folder)
    follow(reference, Leases(connect(plan.queue_address), "reference", RESPONSES, link.name), ["reference"], 0, link)
