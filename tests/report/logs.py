"""Run directories with logs of a test's choosing."""

from contextlib import closing

from tailrace.config import dump_settings, load_settings
from tailrace.rundir.directory import RunDirectory
from tailrace.rundir.ledger import Entry
from tailrace.rundir.samples import Sample, SampleResponse

HEALTHY = {
    "step_time_s": 1.0,
    "idle/trainer": 0.1,
    "idle/rollout": 0.1,
    "reward/mean": 0.5,
    "reward/timeouts": 0,
    "reward/errors": 0,
    "groups/trained": 8,
    "groups/filtered": 0,
    "groups/failed": 0,
    "groups/stale": 0,
    "groups/no_signal": 1,
    "response_length/mean": 20,
    "response_length/truncated": 0.1,
    "logprob_gap": 0.02,
}


def line(step, **changes):
    return {"step": step, "time_s": 2.0 * step, **HEALTHY, **changes}


def sample(prompt="say 1", text="1", **more):
    response = SampleResponse(text, 1, False, [(0, 1)], **{"reward": 1.0, "spans": [(0, len(text))], **more})
    return Sample(0, "source", prompt, "1", [response])


def write(path, lines, samples=(), words=(), cause="it fell over"):
    with RunDirectory(str(path)) as run, closing(run.open_timeline()) as timeline:
        run.settings_file.write_text(dump_settings(load_settings(*words)))
        run.samples.mkdir()
        timeline.mark("trainer", 0, "training")
        timeline.mark("trainer", 0, "dead", cause)
        for metrics in lines:
            run.add_metrics(metrics)
            run.add_to_ledger([Entry(0, 0, "trained", metrics["step"])])
            run.write_samples("step", metrics["step"], list(samples))
    return run
