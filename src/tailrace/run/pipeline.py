"""Every group from its admission to its line in the ledger, as a state machine with no I/O.

    admit ──> unplaced ──> under way ──> ready ──> in a step ──> committed
                 ^          (has a row)    │ ^         │
                 └──── its row is lost ────┘ └─ undo ──┘        filtered, failed and stale groups leave on the way

`store.py` carries out what it decides: it gives the unplaced groups their rows, and clears those that are done with.
`adaptive.py` may defer a prompt, which then gets only a line in the ledger, or have a scored group admitted again.
"""

import logging
import math
from collections import Counter, deque
from collections.abc import Collection, Sequence

from tailrace.agents import AgentFailures
from tailrace.config.settings import Settings
from tailrace.data import PromptSet, PromptStream
from tailrace.errors import InputError, RunError
from tailrace.group import Group, Prompt
from tailrace.observe.metrics import Unadapted
from tailrace.run.adaptive import AdaptiveSampling
from tailrace.run.admission import Admission
from tailrace.run.rows import Job
from tailrace.rundir.checkpoints import Manifest
from tailrace.rundir.ledger import Entry, Ledger, Outcome
from tailrace.rundir.prompt_record import PromptRecord

log = logging.getLogger(__name__)

_HOPELESS = {
    "filtered": "were filtered, since the responses in each were equally right or wrong. The prompts are too easy or "
    "too hard for the model, or the reward cannot tell them apart: turn off algorithm.filter_groups and read samples/",
    "failed": "got no score for any response. The reward function returns None, fails or exceeds reward.timeout_s, or "
    "the environment or the agent fails, as an earlier warning shows",
}
_SKIPPED = {
    "prompts/overlong": "prompts of more than data.max_prompt_tokens",
    "prompts/blank": "rows with a blank answer",
}
_SKIPPED_ROWS = {
    "prompts/overlong": "rows with a turn of more than rollout.max_response_tokens, or more than "
    "data.max_prompt_tokens before one",
    "prompts/blank": "rows with no assistant turn to train on, and pairs of equal responses",
}


def open_stream(settings: Settings, prompts: PromptSet, manifest: Manifest) -> PromptStream:
    data, epochs = settings.data, settings.train.epochs
    return PromptStream(
        prompts, seed=settings.seed, shuffle=data.shuffle, epochs=epochs, weights=data.weights, start=manifest.position
    )


def _ends_in_first_epoch(settings: Settings, rows: int) -> bool:
    train = settings.train
    if train.steps is None or settings.algorithm.filter_groups or settings.data.weights:
        return False
    return train.steps * train.groups_per_step <= rows


class Pipeline:
    """Groups go by their numbers in the ledger."""

    def __init__(
        self, settings: Settings, prompts: PromptSet, manifest: Manifest, record: PromptRecord | None = None
    ) -> None:
        train = settings.train
        self.admission = Admission(
            train.groups_per_step,
            settings.max_staleness,
            step=manifest.step,
            last_step=train.steps,
            drop_slow=train.slow_groups == "drop",
        )
        self.stream = open_stream(settings, prompts, manifest)
        self.ledger = Ledger()
        self.adaptive = AdaptiveSampling(settings, len(prompts), record)
        self.agent_failures = AgentFailures(settings)
        self.broken_row: InputError | None = None
        """Set when the stream reaches one, which only happens in very large files. The run then saves and stops."""
        self._settings = settings
        self._again: deque[tuple[Prompt, int]] = deque()  # with their epochs: what the checkpoint left open
        for row, epoch in manifest.open_groups:
            if prompt := prompts.get(row):
                self._again.append((prompt, epoch))
            else:  # other tools have made the prompt too long
                self.ledger[self.ledger.admit(row, epoch)].outcome = "filtered"
        self._prompts: dict[int, Prompt] = {}  # of every group that is admitted and has no outcome
        self._to_resample: dict[int, Prompt] = {}  # these wait to be admitted again
        self._discarded: list[int] = []  # since the last commit
        self._rows: dict[int, int] = {}
        self._ready: dict[int, Group] = {}
        self._in_step: list[int] = []
        self._garbage: list[int] = []
        self._problems: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._streak = 0  # discarded groups since the last usable one
        if settings.algorithm.curriculum and not manifest.step and _ends_in_first_epoch(settings, len(prompts)):
            log.warning("algorithm.curriculum will defer nothing, since train.steps ends before any prompt comes again")

    @property
    def step(self) -> int:
        """The latest step that has been given its groups."""
        return self.admission.step

    @property
    def in_step(self) -> bool:
        """Whether that step has been neither committed nor undone."""
        return bool(self._in_step)

    @property
    def finished(self) -> bool:
        limit = self._settings.train.steps
        drained = not (self.admission.unfinished or self.admission.ready or self._has_more_prompts())
        return drained or (limit is not None and self.step >= limit)

    def expected_last_step(self) -> int:
        """Return the step with which the run ends if the rest of its data goes at the pace so far. Ask during a step.

        Rows that are skipped, filtered or deferred make an epoch shorter. A learning rate that is planned for this
        many steps therefore falls with the share of the data that has gone by, and ends its decay with the run.
        """
        train, limits = self._settings.train, [self._settings.train.steps]
        if train.epochs:
            for_later_steps = len(self._prompts) - len(self._in_step) + len(self._to_resample) + len(self._again)
            used, total = self.stream.rows_seen - for_later_steps, train.epochs * self.stream.epoch_rows
            limits.append(math.ceil(self.step * total / min(used, total)))  # a resume may have lowered the epochs
        return min(limit for limit in limits if limit)

    def open_entries(self) -> list[Entry]:
        """Return one for each group that has been admitted, before a resume too, and has no line in the ledger yet."""
        return self.ledger.open_entries() + [Entry(prompt.row, epoch) for prompt, epoch in self._again]

    def admit(self) -> None:
        """Admit as many prompts as the staleness bound allows."""
        for _ in range(self.admission.room()):
            if not self._has_more_prompts() or self.broken_row:
                break
            if taken := self._next_group():
                number, prompt = taken
                self._prompts[number] = prompt
                self.admission.admit(number)
        for key, count in self._skipped().items():
            if count and key not in self._warned:
                self._warned.add(key)
                what = _SKIPPED_ROWS if self._settings.supervised else _SKIPPED
                log.warning("skipping %s; %s counts them", what[key], key)

    def unplaced(self) -> list[Job]:
        """Return a job for each group that needs a row."""
        if len(self._rows) == len(self._prompts):
            return []
        return [self._job(number) for number in self._prompts if number not in self._rows]

    def place(self, jobs: Sequence[Job], rows: Sequence[int]) -> None:
        self._rows.update({job.group: row for job, row in zip(jobs, rows, strict=True)})

    def take_garbage(self) -> list[int]:
        """Return the rows that are no longer needed, each once."""
        rows, self._garbage = self._garbage, []
        return rows

    def judge(self, row: int, number: int, group: Group) -> None:
        """Make a group that has been through all the stages ready for a step, or discard it."""
        if self._rows.get(number) != row:  # it has been issued again since
            return
        self.agent_failures.record(group)
        entry = self.ledger[number]
        entry.min_version, entry.max_version = min(group.versions(), default=None), max(group.versions(), default=None)
        self._problems.update(response.problem for response in group.responses if response.problem)
        self.adaptive.observe(number, group, entry.resamples)
        if self.adaptive.should_resample(group, entry.resamples):
            self._resample(number)
            return
        samples = [response for response in group.responses if response.is_sample and not response.greedy]
        scored = any(response.reward is not None or not self._settings.policy_coef for response in samples)
        if any(response.greedy and response.reward is None for response in group.responses):
            scored = False  # there is no baseline
        if scored and (group.has_signal() or not self._settings.algorithm.filter_groups):
            self.admission.finish(number, min(group.versions()))
            self._ready[number], self._streak = group, 0
            return
        outcome: Outcome = "filtered" if scored else "failed"
        self.admission.discard(number)
        self._discard(number, outcome)
        self._streak += 1
        if self._streak >= max(256 if scored else 32, 10 * self._settings.train.groups_per_step):
            raise RunError(f"{self._streak} groups in a row {_HOPELESS[outcome]}.")

    def lose_rows(self, rows: Collection[int]) -> None:
        """Issue again the groups of these rows. A step under way is left alone: it may have been read."""
        lost = {number for number, row in self._rows.items() if row in rows}
        for number in sorted(lost.difference(self._in_step)):
            self._drop_row(number)
            self.admission.admit(number)
            self.ledger[number].min_version = self.ledger[number].max_version = None

    def take_step(self) -> dict[int, Group]:
        """Return the next step's groups by their rows, or none if it has to wait."""
        for number in self.admission.expire():
            self._discard(number, "stale")
        self._in_step = self.admission.take_step(self._has_more_prompts())
        return {self._rows[number]: self._ready[number] for number in self._in_step}

    def undo_step(self, lost_rows: Collection[int]) -> None:
        """The step was not taken. Its groups are ready again, except for those that storage has lost."""
        numbers, self._in_step = self._in_step, []
        self.admission.undo_step()
        for number in numbers:
            self.admission.finish(number, min(self._ready[number].versions()))
        self.lose_rows(lost_rows)

    def commit(self) -> tuple[list[Entry], dict[str, int], Unadapted | None]:
        """The step has been applied. Return the ledger's new lines, the step's counts, and its comparable rewards."""
        numbers, self._in_step = self._in_step, []
        rescued = sum(self.ledger[number].resamples > 0 and self._ready[number].has_signal() for number in numbers)
        unadapted = self.adaptive.unadapted(numbers)
        for number in numbers:
            self._close(number)
        self.adaptive.commit(numbers, self._discarded)
        self._discarded = []
        entries = self.ledger.commit(self.step, numbers)
        outcomes = Counter(entry.outcome for entry in entries)
        counts = {f"groups/{outcome}": outcomes[outcome] for outcome in ("trained", "filtered", "stale", "failed")}
        counts |= {f"reward/{problem}s": self._problems.pop(problem, 0) for problem in ("timeout", "error")}
        if self._settings.algorithm.resample_unsolved:
            counts |= {"groups/resamples": sum(entry.resamples for entry in entries), "groups/rescued": rescued}
        if self.adaptive.record:
            counts["groups/deferred"] = outcomes["deferred"]
            counts["prompts/always_solved"], counts["prompts/never_solved"] = self.adaptive.record.counts()
        return entries, counts | self._skipped(), unadapted

    def _next_group(self) -> tuple[int, Prompt] | None:
        """Return the number and the prompt of the next group to admit, or None if all that were left are deferred."""
        if self._to_resample:
            number = min(self._to_resample)
            return number, self._to_resample.pop(number)
        while self._has_more_prompts() and not self.broken_row:
            if taken := self._again.popleft() if self._again else self.stream.next():
                prompt, epoch = taken
                number = self.ledger.admit(prompt.row, epoch)
                if self.adaptive.draw(number, prompt.row, epoch):
                    return number, prompt
        self._defer(self.adaptive.take_last_deferred())
        return None

    def _has_more_prompts(self) -> bool:
        try:
            return bool(self._to_resample or self._again or self.broken_row) or not self.stream.exhausted
        except InputError as error:
            self.broken_row = error
            return True

    def _skipped(self) -> dict[str, int]:
        return {"prompts/overlong": self.stream.overlong, "prompts/blank": self.stream.blank}

    def _job(self, number: int) -> Job:
        entry = self.ledger[number]
        seed = f"{self._settings.seed}/{entry.epoch}/{entry.row}"
        if entry.resamples:
            seed += f"+{entry.resamples}"
        return Job(number, seed, self.admission.version, self._prompts[number])

    def _resample(self, number: int) -> None:
        """The group gives up its place and waits for room like a new one, so the staleness bound needs no more."""
        entry = self.ledger[number]
        entry.resamples += 1
        entry.min_version = entry.max_version = None
        self.admission.discard(number)
        self._drop_row(number)
        self._to_resample[number] = self._prompts.pop(number)

    def _discard(self, number: int, outcome: Outcome) -> None:
        self.ledger[number].outcome = outcome
        self._discarded.append(number)
        self._close(number)

    def _close(self, number: int) -> None:
        """The prompts that were deferred before a group stay open as long as it does, so a resume counts them again."""
        self._defer(self.adaptive.deferred_before(number))
        self._drop_row(number)
        del self._prompts[number]

    def _defer(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self.ledger[number].outcome = "deferred"

    def _drop_row(self, number: int) -> None:
        self._garbage.append(self._rows.pop(number))
        self._ready.pop(number, None)
