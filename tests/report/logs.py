"""Run directories with logs of a test's choosing."""

import random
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


def response(text, reward=None, *, tokens=None, truncated=False, version=0, **more):
    tokens = len(text.split()) if tokens is None else tokens
    return SampleResponse(text, tokens, truncated, [(version, tokens)], reward, spans=[(version, len(text))], **more)


def varied(path, steps=12):
    """Write a run that has some of everything that the explorer sorts and filters by."""
    choose, run = random.Random(0), write(path, [line(step) for step in range(1, steps + 1)])
    words = ["alpha", "Beta", "gamma", "ÉCOLE", "a+b", "ΟΔΟΣ", "😀", "line\nbreak"]

    def group(row, step):
        responses = []
        for _ in range(3):
            text = " ".join(choose.choices(words, k=choose.randint(1, 5)))
            extras = {"format": choose.random()} if step % 3 else {}
            reward = choose.choice([None, 0.0, 1.0, choose.random()])
            responses.append(response(text, reward, truncated=choose.random() < 0.2, extras=extras, version=step))
        return Sample(row, ("maths", "code")[row % 2], f"question {row} about {words[row]}", row, responses)

    for step in range(1, steps + 1):
        run.write_samples("step", step, [group(row, step) for row in choose.sample(range(5), 3)])
    for step in range(steps + 1):
        run.write_samples("val", step, [group(row, step) for row in range(2)])
    return run
