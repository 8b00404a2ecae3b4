"""Writing down each step that is committed: in the run directory, for the loggers, and on the terminal."""

from collections.abc import Mapping, Sequence

from tailrace.config.settings import Settings
from tailrace.group import Group
from tailrace.observe.metrics import Metrics, Unadapted, step_metrics, without_sampling
from tailrace.observe.patterns import pattern_metrics
from tailrace.observe.terminal import TerminalView
from tailrace.run.balance import Balance
from tailrace.run.meter import Meter
from tailrace.rundir.directory import RunDirectory
from tailrace.rundir.ledger import Entry
from tailrace.rundir.resuming import SettingChange
from tailrace.rundir.samples import Sample


class Recorder:
    def __init__(
        self,
        settings: Settings,
        changes: Sequence[SettingChange],
        directory: RunDirectory,
        view: TerminalView,
        meter: Meter,
        balance: Balance | None,
        *,
        by_source: bool,
    ) -> None:
        self._by_source = by_source
        self.meter, self.say = meter, view.say
        self._settings, self._changes, self._settings_written = settings, changes, False
        self._directory, self._view, self._balance = directory, view, balance

    def before_step(self) -> None:
        """New settings replace the checkpoint's only once a step has been taken with them."""
        if not self._settings_written:
            self._directory.write_settings(self._settings, self._changes)
            self._settings_written = True

    def step(
        self,
        step: int,
        groups: Sequence[Group],
        logged: Sequence[Group],
        metrics: Metrics,
        entries: Sequence[Entry],
        sizes: Mapping[str, int],
        unadapted: Unadapted | None,
    ) -> None:
        """`logged` are the groups for samples/, which alone have their text.

        `metrics` has what the trainers and the pipeline measured, and `sizes` the number of workers in each role.
        """
        timing = self.meter.lap(metrics["response_tokens"] or 0)
        of_groups = step_metrics(step, groups, by_source=self._by_source, unadapted=unadapted)
        line = {"step": step, **timing, **of_groups, **metrics}
        groups, logged = [group.without_greedy() for group in groups], [group.without_greedy() for group in logged]
        if self._settings.generates:
            line |= pattern_metrics(groups, logged, overlong_penalty=self._settings.algorithm.overlong_penalty > 0)
        if self._settings.supervised:
            line = without_sampling(line)
        self._directory.add_step(line, entries)
        self._view.step(line)
        if self._balance and (advice := self._balance.advice(timing, sizes["trainer"], sizes["rollout"])):
            self._view.say(advice)
        self._write_samples(step, logged)

    def _write_samples(self, step: int, groups: Sequence[Group]) -> None:
        samples = list(map(Sample.of, groups))
        if not self._settings.generates:  # no version of the weights sampled them
            for response in (response for sample in samples for response in sample.responses):
                response.versions = []
                response.spans = [(None, length) for _, length in response.spans]
        self._directory.write_samples("step", step, samples)

    def outcomes(self, entries: Sequence[Entry]) -> None:
        self._directory.add_to_ledger(entries)
