"""The supervisor's side of the queue: admitting prompts, judging scored groups, and handing steps to the trainer."""

import contextlib
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from tailrace.config.settings import Settings
from tailrace.data import PromptSet, PromptStream
from tailrace.errors import InputError, RunError
from tailrace.group import Group, Prompt, Response
from tailrace.queue import BatchMeta, Client, RowGone, RowLost, Server
from tailrace.run.admission import Admission
from tailrace.run.rows import PARTITION, Job, Row, read_rows, read_rows_patiently, select, to_batch, with_text
from tailrace.run.stages import JOB, RESPONSES, SCORES, roles
from tailrace.rundir.checkpoints import Manifest
from tailrace.rundir.ledger import Entry, Ledger, Outcome
from tailrace.rundir.samples import Sample

log = logging.getLogger(__name__)

_HOPELESS = {
    "filtered": "were filtered, since all the answers in each were equally right or wrong. The prompts are too easy or "
    "too hard for the model, or the reward cannot tell them apart: turn off algorithm.filter_groups and read samples/",
    "failed": "got no score for any answer. The reward function returns None, fails or exceeds reward.timeout_s, or "
    "the environment fails, as an earlier warning shows",
}
_SKIPPED = {
    "prompts/overlong": "prompts of more than data.max_prompt_tokens",
    "prompts/blank": "rows with a blank answer",
}


class Pipeline:
    def __init__(
        self, settings: Settings, prompts: PromptSet, queue: Server, client: Client, manifest: Manifest
    ) -> None:
        train = settings.train
        self.admission = Admission(
            train.groups_per_step,
            settings.max_staleness,
            step=manifest.step,
            last_step=train.steps,
            drop_slow=train.slow_groups == "drop",
        )
        self.stream = PromptStream(
            prompts, seed=settings.seed, shuffle=settings.data.shuffle, epochs=train.epochs, start=manifest.position
        )
        self.ledger = Ledger()
        self._settings, self._queue, self._client = settings, queue, client
        self.broken_row: InputError | None = None
        """Set when the stream reaches one, which only happens in very large files. The run then saves and stops."""
        self._again: deque[tuple[Prompt, int]] = deque()
        for row, epoch in manifest.open_groups:
            if prompt := prompts.get(row):
                self._again.append((prompt, epoch))
            else:  # other tools have made the prompt too long
                self.ledger[self.ledger.admit(row, epoch)].outcome = "filtered"
        self._prompts: dict[int, Prompt] = {}  # of every group that is under way, ready or being trained on
        self._rows: dict[int, int] = {}  # their rows in the queue; one that has none yet is waiting for storage
        self._ready: dict[int, Group] = {}
        self._in_step: list[int] = []
        self._problems: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._streak = 0  # discarded groups since the last usable one

    @property
    def more_prompts(self) -> bool:
        try:
            return bool(self._again or self.broken_row) or not self.stream.exhausted
        except InputError as error:
            self.broken_row = error
            return True

    @property
    def finished(self) -> bool:
        admission, limit = self.admission, self._settings.train.steps
        drained = not (admission.unfinished or admission.ready or self.more_prompts)
        return drained or (limit is not None and admission.step >= limit)

    @property
    def in_step(self) -> bool:
        """Whether a step has been given its groups, and has been neither committed nor undone."""
        return bool(self._in_step)

    def open_entries(self) -> list[Entry]:
        """Of every group that has been admitted, before a resume too, and has no line in the ledger yet."""
        return self.ledger.open_entries() + [Entry(prompt.row, epoch) for prompt, epoch in self._again]

    def watch(self, post: Callable[[Callable[[], None]], None]) -> None:
        """From a thread, post an event for each group that has all its fields."""
        complete = roles(self._settings)["trainer"].needs

        def fail(error: Exception) -> None:
            raise RunError(f"the sample queue failed: {error}") from error

        def deliver(meta: BatchMeta) -> None:
            """The rows have been consumed, so each must get an event, whatever has become of the others."""
            try:
                for row in read_rows_patiently(self._client, meta):
                    post(partial(self._judge, row))
            except (RowLost, RowGone):
                if len(meta) == 1:
                    post(partial(self._issue_again, meta.global_indexes))
                else:
                    for one in meta:
                        deliver(one)

        def follow() -> None:
            while True:
                try:
                    meta = self._client.get_meta(complete, 256, PARTITION, task_name="judge", min_size=1)
                    deliver(meta.select_fields([JOB, SCORES]))
                except TimeoutError:
                    continue  # the monitor keeps the deadline for this wait
                except Exception as error:  # also how the thread ends, once the run has closed the client
                    return post(partial(fail, error))

        threading.Thread(target=follow, daemon=True).start()

    def admit(self) -> None:
        """Put as many prompts in the queue as the staleness bound allows, in one atomic put."""
        for _ in range(self.admission.room()):
            if not self.more_prompts or self.broken_row:
                break
            if taken := self._again.popleft() if self._again else self.stream.next():
                group = self.ledger.admit(taken[0].row, taken[1])
                self._prompts[group] = taken[0]
                self.admission.admit(group)
        if len(self._rows) < len(self._prompts):
            groups = [group for group in self._prompts if group not in self._rows]
            with contextlib.suppress(TimeoutError, ConnectionError):  # storage is being replaced, so try again later
                meta = self._client.put(to_batch(list(map(self._row, groups))), partition_id=PARTITION, timeout_s=0)
                self._rows.update(zip(groups, meta.global_indexes, strict=True))
        for key, count in self._skipped().items():
            if count and key not in self._warned:
                self._warned.add(key)
                log.warning("skipping %s; %s counts them", _SKIPPED[key], key)

    def take_step(self) -> dict[int, Group]:
        """The next step's groups, by their rows in the queue; or none, if it has to wait."""
        for group in self.admission.expire():
            self._discard(group, "stale")
        self._in_step = self.admission.take_step(self.more_prompts)
        return {self._rows[group]: self._ready[group] for group in self._in_step}

    def undo_step(self) -> None:
        """The step was not taken. Its groups are ready again, except for those that storage has lost."""
        groups, self._in_step = self._in_step, []
        self.admission.undo_step()
        for group in groups:
            self.admission.finish(group, min(self._ready[group].versions()))
        self._issue_again(self._client.get_lost_rows(PARTITION).global_indexes)

    def lose_storage(self) -> None:
        """Storage has died. A step that is under way is left alone, since the trainers may have read its rows."""
        self._queue.drop_units()
        self._begin_again(sorted(self._prompts.keys() - self._in_step))

    def take_back(self, worker: str) -> None:
        self._client.revoke(worker)

    def depth(self) -> dict[str, int]:
        """Groups under way, groups that are ready to train, and the bytes that they hold."""
        admission, held = self.admission, self._client.get_stats()["bytes"]
        return {"queue/unfinished": admission.unfinished, "queue/ready": admission.ready, "queue/bytes": held}

    def to_log(self) -> list[Sample] | None:
        """Read the first few of the step's groups, with their text. Returns None for as long as storage is silent."""
        rows = [self._rows[group] for group in self._in_step[: self._settings.train.log_groups]]
        try:
            found = read_rows(self._client, select(rows, [RESPONSES])) if rows else []
        except RowLost:  # since the trainers read them
            return []
        except ConnectionError:
            return None
        pairs = zip(self._in_step, found, strict=False)
        return [
            Sample.of(
                Group(
                    self._ready[group].prompt,
                    list(map(with_text, self._ready[group].responses, row.decode(RESPONSES, list[Response]))),
                )
            )
            for group, row in pairs
        ]

    def commit(self) -> tuple[list[Entry], dict[str, int]]:
        """The step is applied: clear its rows, and return the ledger's new lines and the step's counts."""
        groups, self._in_step = self._in_step, []
        self._close(groups)
        entries = self.ledger.commit(self.admission.step, groups)
        outcomes = Counter(entry.outcome for entry in entries)
        counts = {f"groups/{outcome}": outcomes[outcome] for outcome in ("trained", "filtered", "stale", "failed")}
        counts |= {f"reward/{problem}s": self._problems.pop(problem, 0) for problem in ("timeout", "error")}
        return entries, counts | self._skipped()

    def _skipped(self) -> dict[str, int]:
        return {"prompts/overlong": self.stream.overlong, "prompts/blank": self.stream.blank}

    def _row(self, group: int) -> dict[str, object]:
        prompt, epoch = self._prompts[group], self.ledger[group].epoch
        return {"job": Job(group, f"{self._settings.seed}/{epoch}/{prompt.row}", self.admission.version, prompt)}

    def _judge(self, row: Row) -> None:
        group, sample = row.job().group, row.group()
        if self._rows.get(group) != row.meta.global_indexes[0]:  # it has been issued again since
            return
        entry = self.ledger[group]
        entry.min_version, entry.max_version = min(sample.versions()), max(sample.versions())
        self._problems.update(response.problem for response in sample.responses if response.problem)
        scored = not self._settings.policy_coef or any(response.reward is not None for response in sample.responses)
        if scored and (sample.has_signal() or not self._settings.algorithm.filter_groups):
            self.admission.finish(group, entry.min_version)
            self._ready[group], self._streak = sample, 0
            return
        outcome: Outcome = "filtered" if scored else "failed"
        self.admission.discard(group)
        self._discard(group, outcome)
        self._streak += 1
        if self._streak >= max(256 if scored else 32, 10 * self._settings.train.groups_per_step):
            raise RunError(f"{self._streak} groups in a row {_HOPELESS[outcome]}.")

    def _discard(self, group: int, outcome: Outcome) -> None:
        self.ledger[group].outcome = outcome
        self._close([group])

    def _issue_again(self, lost_rows: list[int]) -> None:
        groups = {group for group, row in self._rows.items() if row in lost_rows}
        self._begin_again(sorted(groups.difference(self._in_step)))

    def _begin_again(self, groups: list[int]) -> None:
        self._clear(groups)
        for group in groups:
            self.admission.admit(group)
            self.ledger[group].min_version = self.ledger[group].max_version = None

    def _close(self, groups: list[int]) -> None:
        self._clear(groups)
        for group in groups:
            del self._prompts[group]

    def _clear(self, groups: list[int]) -> None:
        rows = [self._rows.pop(group) for group in groups if group in self._rows]
        self._client.clear_samples(BatchMeta(rows, [PARTITION] * len(rows)))
        for group in groups:
            self._ready.pop(group, None)
