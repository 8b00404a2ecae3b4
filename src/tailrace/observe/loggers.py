"""Metrics for other programs: TensorBoard, Weights & Biases and Prometheus. metrics.jsonl remains the record."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, get_args

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tailrace.config.settings import LogSettings
from tailrace.errors import InputError
from tailrace.observe.timeline import Timeline, Work
from tailrace.system.extras import require

log = logging.getLogger(__name__)

_UPLOAD_S = 120  # by default W&B waits for ever at the end, if the network is down
# By itself W&B would upload the terminal's output, the command line, the script, and git's remote and changes. Each
# can hold a secret.
_NO_CAPTURE: dict[str, Any] = {
    "console": "off",
    "x_disable_meta": True,
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
}

Values = Mapping[str, float]


class Logger(Protocol):
    def begin(self, first_step: int) -> None:
        """What was logged from this step on is void, as the run has gone back to a checkpoint."""

    def add(self, step: int, values: Values) -> None:
        """A validation comes after later steps."""

    def close(self, *, failed: bool) -> None: ...


def check_loggers(settings: LogSettings) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(settings, name):
            require(name, name, f"log.{name}")


class Loggers:
    """One that cannot start refuses the run. One that fails later is dropped, as no chart is worth a run."""

    def __init__(self) -> None:
        self._open: list[Logger] = []

    def open(self, settings: LogSettings, run_dir: Path, config: dict[str, Any], timeline: Timeline) -> None:
        """`config` leaves the machine, so it must come from `public_settings`."""
        if settings.prometheus_port:
            self._open.append(Prometheus(settings.prometheus_host, settings.prometheus_port, timeline))
        if settings.tensorboard:
            self._open.append(TensorBoard(run_dir / "tensorboard"))
        if settings.wandb:
            self._open.append(WeightsAndBiases(settings.wandb, run_dir, config, resumed=timeline.resumed))

    def begin(self, first_step: int) -> None:
        self._each(lambda logger: logger.begin(first_step))

    def add(self, step: int, metrics: Mapping[str, float | None]) -> None:
        values = {key: value for key, value in metrics.items() if value is not None and key != "step"}
        self._each(lambda logger: logger.add(step, values))

    def __enter__(self) -> "Loggers":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._each(lambda logger: logger.close(failed=error not in (None, KeyboardInterrupt)))

    def _each(self, action: Callable[[Logger], None]) -> None:
        for logger in list(self._open):
            try:
                action(logger)
            except Exception as error:
                self._open.remove(logger)
                log.warning("%s failed, and gets no more metrics: %r", type(logger).__name__, error)
                with suppress(Exception):
                    logger.close(failed=True)


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder.mkdir(exist_ok=True)
        self._new_writer = partial(SummaryWriter, folder)
        self._writer: Any = None

    def begin(self, first_step: int) -> None:
        self.close(failed=False)
        self._writer = self._new_writer(purge_step=first_step)

    def add(self, step: int, values: Values) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def close(self, *, failed: bool) -> None:
        if self._writer:
            self._writer.close()


class WeightsAndBiases:
    def __init__(self, project: str, run_dir: Path, config: dict[str, Any], *, resumed: bool) -> None:
        import wandb

        (known := run_dir / "wandb/id").parent.mkdir(exist_ok=True)
        if not (resumed and known.exists()):
            known.write_text(secrets.token_hex(8))
        try:
            self._run = wandb.init(
                project=project,
                name=run_dir.name,
                id=known.read_text(),
                dir=run_dir,
                resume="allow",
                reinit="create_new",  # the caller may have a run of their own
                settings=wandb.Settings(finish_timeout=_UPLOAD_S, **_NO_CAPTURE),
            )
        except (wandb.Error, ValueError) as error:
            raise InputError(f"log.wandb: {error} To log without an account, set WANDB_MODE=offline.") from None
        self._run.config.update(config, allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # its own step may only rise, and a validation's does not

    def begin(self, first_step: int) -> None:
        """Its history cannot be cut back, so steps that are taken again appear twice."""

    def add(self, step: int, values: Values) -> None:
        self._run.log({**values, "step": step})

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class Prometheus(Collector):
    def __init__(self, host: str, port: int, timeline: Timeline) -> None:
        self._timeline, self._latest, self._step, self._stepped_at = timeline, dict[str, float](), 0, time.time()
        (registry := CollectorRegistry()).register(self)
        try:
            self._server, self._thread = start_http_server(port, host, registry)
        except OSError as error:
            raise InputError(f"log.prometheus_port: cannot listen on {host}:{port}: {error.strerror}") from None

    def begin(self, first_step: int) -> None:
        self._latest, self._step = {}, max(0, first_step - 1)

    def add(self, step: int, values: Values) -> None:
        self._latest = {**self._latest, **values}
        if step > self._step:
            self._step, self._stepped_at = step, time.time()

    def collect(self) -> Iterator[Metric]:
        """In the server's thread, so it reads copies."""
        yield GaugeMetricFamily("tailrace_step", "Steps taken", self._step)
        yield GaugeMetricFamily("tailrace_step_timestamp_seconds", "Of the last step, or the launch", self._stepped_at)
        latest = GaugeMetricFamily("tailrace_metric", "The latest value of a key of metrics.jsonl", labels=["name"])
        for name, value in self._latest.items():
            latest.add_metric([name], value)
        workers = GaugeMetricFamily("tailrace_workers", "Workers, by what they are doing", labels=["role", "state"])
        deaths = CounterMetricFamily("tailrace_deaths", "Workers that died or froze", labels=["role"])
        counts = Counter[tuple[str, str]]((role, state) for (role, _), state in self._timeline.states.copy().items())
        for role in sorted({role for role, _ in counts}):
            deaths.add_metric([role], self._timeline.deaths[role])
            for state in (*get_args(Work), "dead"):
                workers.add_metric([role, state], counts[role, state])
        yield from (latest, workers, deaths)

    def close(self, *, failed: bool) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()
