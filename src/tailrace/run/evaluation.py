"""`tailrace eval`: one validation, by a validator alone."""

import logging

from tailrace.config import scrub
from tailrace.config.settings import Settings
from tailrace.errors import RunError
from tailrace.observe.metrics import Metrics
from tailrace.run.checks import check_input
from tailrace.run.events import Replied, Stalled, WorkerLost
from tailrace.run.fleet.launcher import Launcher
from tailrace.run.fleet.monitor import WorkerMonitor
from tailrace.run.fleet.placement import Placement
from tailrace.run.fleet.pools import WorkerId
from tailrace.run.fleet.reconciler import Reconciler
from tailrace.run.messages import Validate

log = logging.getLogger(__name__)

_VALIDATOR = WorkerId("validator", 0)


def evaluate(settings: Settings, launcher: Launcher) -> Metrics:
    plan, _ = check_input(settings, training=False)
    placement = Placement(settings, launcher)
    reconciler = Reconciler(settings, placement)
    launcher.reserve(placement.arrange([_VALIDATOR]))
    with WorkerMonitor(launcher, placement, settings) as monitor:
        while True:
            if not monitor.workers and placement.has_room(_VALIDATOR, essential=True):
                monitor.start(_VALIDATOR, plan).send(Validate(0))
            for event in monitor.poll("validation" if monitor.workers else "room for the validator"):
                match event:
                    case Replied(_, reply):
                        return reply.metrics
                    case WorkerLost(worker, cause, error):
                        if error := error or reconciler.count_death(worker.id, cause):
                            raise error
                        log.warning("%s; starting another", scrub(cause, settings))
                    case Stalled(description):
                        raise RunError(description)
