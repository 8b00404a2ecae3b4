"""A group's row in the queue. Each stage waits for the fields that it needs, and adds its own.

supervisor   job
rollout      prompt, tokens, loss_mask and rollout_logprobs (all responses end to end), sample, and its teacher
reward       scored (the sample again, with its rewards and without its text)
teacher      teacher, top_ids, top
reference    reference

The last two stages have a value for each sampled token, as `rollout_logprobs` has. They run beside the reward.
"""

import contextlib
import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from tailrace.config.settings import Settings
from tailrace.data import Prompt
from tailrace.observe.samples import Sample
from tailrace.queue import BatchMeta, Client, LeaseLost, RowGone, RowLost
from tailrace.run.plan import role_sizes
from tailrace.run.workers import watchdog
from tailrace.trainer.batches import Group, Response, hand_out

log = logging.getLogger(__name__)

PARTITION = "groups"
LEASE_S = 20.0
RESPONSES = ["prompt", "tokens", "loss_mask", "sample"]


class Job(msgspec.Struct, frozen=True):
    group: int
    seed: str
    min_version: int
    """No token of the group may come from older weights."""
    prompt: Prompt


@dataclass(frozen=True, eq=False)
class Row:
    meta: BatchMeta
    fields: dict[str, Any]

    def decode(self, field: str, kind: type[Any]) -> Any:
        return msgspec.json.decode(self.fields[field], type=kind)


def route_field(teacher: int) -> str:
    return f"for teacher {teacher}"


def route(settings: Settings, job: Job) -> dict[str, object]:
    """A field that only the workers of this row's teacher wait for."""
    return {route_field(settings.distill.teacher_for(job.prompt.data_source)): 1} if settings.distill.teacher else {}


def teacher_fields(settings: Settings) -> list[str]:
    return (["teacher"] + ["teacher_topk_ids", "teacher_topk_logprobs"] * settings.distill.uses_top_k) * bool(
        settings.distill.teacher
    )


def token_fields(settings: Settings) -> list[str]:
    """Those that the loss needs, with a value for each sampled token."""
    return ["rollout_logprobs", *teacher_fields(settings), *["reference"] * role_sizes(settings)["reference"]]


def as_group(fields: Mapping[str, Any], sample: Sample, known: Sequence[str] = ()) -> Group:
    lengths = [response.tokens for response in sample.responses]
    parts = zip(fields["tokens"].split(lengths), fields["loss_mask"].split(lengths), sample.responses, strict=True)
    responses = [Response(tokens, loss_mask, shown.reward) for tokens, loss_mask, shown in parts]
    for name in known:
        hand_out(responses, name, fields[name])
    return Group(fields["prompt"], responses)


def connect(address: str, unit_timeout_s: float | None = None) -> Client:
    """The queue lives in the supervisor, which Ctrl-Z may silence for any time, and whose death ends every worker."""
    return Client(address, silence_s=math.inf, unit_timeout_s=unit_timeout_s)


def to_batch(rows: Sequence[dict[str, Any]]) -> TensorDict:
    columns = {name: NonTensorStack(*(NonTensorData(_travelling(row[name])) for row in rows)) for name in rows[0]}
    return TensorDict(columns, batch_size=[len(rows)])


def _travelling(value: object) -> object:
    return value if isinstance(value, torch.Tensor) else msgspec.json.encode(value)


def read_rows(client: Client, meta: BatchMeta) -> list[Row]:
    return [Row(one, fields) for one, fields in zip(meta, client.get_rows(meta), strict=True)]


def read_rows_patiently(client: Client, meta: BatchMeta) -> list[Row]:
    """Wait for storage that is silent. It comes back, or the supervisor gives it up and this raises `RowLost`."""
    with watchdog.waiting_for_storage():
        while True:
            try:
                return read_rows(client, meta)
            except ConnectionError:
                client.get_stats()  # raises if it is the queue itself that has gone


class Leases:
    """A stage's rows: taken on lease, renewed while it works on them, and acknowledged with their result. If the
    holder dies the supervisor takes them back; if a result is lost in any other way, the lease runs out."""

    def __init__(self, client: Client, task: str, fields: Sequence[str], holder: str, lease_s: float = LEASE_S) -> None:
        self._client, self._task, self._fields, self._holder, self._lease_s = client, task, fields, holder, lease_s
        self._held: set[Row] = set()
        self._being_read: list[BatchMeta] = []
        self._changed = threading.Condition()
        self._warned = False

    @property
    def held(self) -> int:
        return len(self._held)

    def arrivals(self, at_once: Callable[[], int], batches: int) -> Iterator[list[Row]]:
        """Yield rows whenever fewer than that many batches are held. Their leases are renewed until this is closed."""
        closed = threading.Event()
        threading.Thread(target=self._renew, args=(closed,), daemon=True).start()
        try:
            while True:
                watchdog.tick()
                with watchdog.waiting_for_storage():
                    with self._changed:
                        has_room = self._changed.wait_for(lambda: self.held < batches * at_once(), self._lease_s / 4)
                    rows = self._take(max(1, at_once())) if has_room else []
                if rows:
                    yield rows
        finally:
            closed.set()

    def deliver_to(self, receive: Callable[[list[Row]], None], at_once: Callable[[], int], batches: int) -> None:
        def forward() -> None:
            for rows in self.arrivals(at_once, batches):
                receive(rows)

        threading.Thread(target=forward, daemon=True).start()

    def finish(self, row: Row, result: dict[str, Any]) -> None:
        # Either the row went to another worker, whose result stands, or storage has failed and it is issued again.
        with watchdog.waiting_for_storage(), contextlib.suppress(LeaseLost, RowGone, RowLost, ConnectionError):
            while not self._put(row, result):
                watchdog.tick()
                self._client.renew(row.meta)
        with self._changed:
            self._held.discard(row)
            self._changed.notify()

    def _put(self, row: Row, result: dict[str, Any]) -> bool:
        """A step that ends makes room. If none can, the run stalls and says so, where doing the row again would not."""
        try:
            self._client.put(to_batch([result]), row.meta.copy(), ack=True, timeout_s=self._lease_s / 4)
        except TimeoutError:
            if not self._warned and self._client.get_stats()["bytes"]:  # otherwise storage is being replaced
                self._warned = True
                log.warning("the queue is full: lower train.groups_per_step, max_staleness or distill.top_k")
            return False
        return True

    def _renew(self, closed: threading.Event) -> None:
        """In a thread of its own, since taking and finishing can each wait for storage for longer than a lease."""
        with contextlib.suppress(ConnectionError):  # the queue has ended
            while not closed.wait(self._lease_s / 4):
                with self._changed:
                    held = BatchMeta.concat([*self._being_read, *(row.meta.select_fields([]) for row in self._held)])
                if held:
                    with contextlib.suppress(LeaseLost):
                        self._client.renew(held)

    def _take(self, at_once: int) -> list[Row]:
        try:
            meta = self._client.get_meta(
                self._fields,
                at_once,
                PARTITION,
                "fetch",
                self._task,
                timeout_s=self._lease_s / 4,
                lease_s=self._lease_s,
                min_size=1,
                holder=self._holder,
            )
        except TimeoutError:
            return []
        self._being_read, rows = [meta.select_fields([])], []
        try:
            rows = read_rows_patiently(self._client, meta)
        except (RowGone, RowLost):  # one has been trained on meanwhile, or storage has failed
            with contextlib.suppress(LeaseLost):
                self._client.nack(meta)
        with self._changed:
            self._held.update(rows)
            self._being_read = []
        return rows
