"""Adaptive sampling, on prompts that are each solved with some chance, with no model."""

import random
from collections import Counter
from math import comb
from statistics import fmean, stdev

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace import RunError
from tailrace.config import load_settings
from tailrace.group import Group, Prompt, Response
from tailrace.observe.metrics import step_metrics
from tailrace.run.adaptive import RAREST, AdaptiveSampling, mean_over_prompts
from tailrace.run.pipeline import Pipeline
from tailrace.rundir.checkpoints import Checkpoints, Manifest
from tailrace.rundir.prompt_record import PromptRecord
from tailrace.trainer.optimizer import learning_rate
from tests.run.simulated import Prompts, checkpoint_of

CURRICULUM, RESAMPLE, FILTER = "algorithm.curriculum=true", "algorithm.resample_unsolved=2", "algorithm=dapo"
FALLING = ["train.lr=1", "train.lr_schedule=linear"]
MIXED = [1.0] * 20 + [0.95] * 10 + [0.5] * 5 + [0.1] * 10 + [0.0] * 5


class Training:
    """A real pipeline. A response is right with its row's chance, by its seed.

    Groups finish in an order that `order` seeds, or with None in the order in which they began.
    """

    def __init__(self, chances, *words, order=0):
        self.settings = load_settings("max_staleness=0", "rollout.group_size=4", *words)
        self._order = None if order is None else random.Random(order)
        self.chances, self.prompts = list(chances), Prompts(len(chances))
        self.prompts.entry_rows = [range(len(chances) // 2), range(len(chances) // 2, len(chances))]
        self.pipeline = Pipeline(self.settings, self.prompts, Manifest(identity={}))
        self.lines, self.ledger, self.waves, self._under_way, self._rows = [], [], [], [], 0

    def run(self, until=None):
        pipeline = self.pipeline
        while not pipeline.finished and pipeline.step != until:
            self._admit()
            if groups := pipeline.take_step():
                lr = learning_rate(self.settings.train, pipeline.step, pipeline.expected_last_step())
                entries, counts, unadapted = pipeline.commit()
                self.lines.append(step_metrics(pipeline.step, list(groups.values()), unadapted=unadapted) | counts)
                self.lines[-1]["lr"] = lr
                self.lines[-1]["trained/mean"] = step_metrics(pipeline.step, list(groups.values()))["reward/mean"]
                self.ledger += entries
                pipeline.admission.version = pipeline.step
            elif self._under_way:
                row, job = self._under_way.pop(self._order.randrange(len(self._under_way)) if self._order else 0)
                pipeline.judge(row, job.group, self._sample(job))
        if pipeline.finished:
            self.ledger += pipeline.ledger.commit(pipeline.step, trained=[])
        return self

    def resume(self):
        """From a checkpoint that is taken, as in a run, once the next prompts have been admitted."""
        self.pipeline.admit()
        self.pipeline = Pipeline(self.settings, self.prompts, *checkpoint_of(self.pipeline))
        self._under_way = []
        return self

    def _admit(self):
        self.pipeline.admit()
        if jobs := self.pipeline.unplaced():
            rows = range(self._rows, self._rows + len(jobs))
            self.pipeline.place(jobs, rows)
            self._rows = rows.stop
            self._under_way += zip(rows, jobs, strict=True)
            self.waves.append([job.seed for job in jobs])

    def _sample(self, job):
        rng = random.Random(job.seed)
        rewards = [float(rng.random() < self.chances[job.prompt.row]) for _ in range(4)]
        versions = [(job.min_version, 1)]
        return Group(job.prompt, [Response(versions=versions, reward=r, extras={"acc": r}) for r in rewards])

    def mean(self, key):
        return fmean(line[key] for line in self.lines if line.get(key) is not None)


def group(*rewards, row=0, **fields):
    return Group(Prompt(row, [1]), [Response(reward=reward, **fields) for reward in rewards])


@pytest.mark.parametrize(
    ("responses", "again"),
    [
        (group(0, 0), True),
        (group(-1, -1, None), True),
        (group(0.1, 0.1), True),
        (group(2, 3, extras={"acc": 0}), True),
        (group(1, 1), False),
        (group(0, 0.1), False),
        (group(0.5, 0.5, extras={"acc": 1}), False),
        (group(0, 0, imputed=True), False),
    ],
)
def test_only_a_group_that_is_all_equally_wrong_is_sampled_again(responses, again):
    adaptive = AdaptiveSampling(load_settings(RESAMPLE), rows=1)
    assert [adaptive.should_resample(responses, resamples) for resamples in range(3)] == [again, again, False]


def test_resampling_gives_hard_prompts_a_signal_and_costs_nothing_on_solved_ones():
    training = Training([1.0, 0.1, 0.0] * 8, RESAMPLE, "train.epochs=40").run()
    resamples = [[entry.resamples for entry in training.ledger if entry.row % 3 == kind] for kind in range(3)]
    assert (set(resamples[0]), set(resamples[1]), set(resamples[2])) == ({0}, {0, 1, 2}, {2})
    assert {entry.outcome for entry in training.ledger} == {"trained"} and len(training.ledger) == 24 * 40
    seeds = [seed for wave in training.waves for seed in wave]
    assert len(set(seeds)) == len(seeds) == 24 * 40 + sum(line["groups/resamples"] for line in training.lines)
    with_signal = 3 * (1 - training.mean("groups/no_signal") / 8)
    assert with_signal == pytest.approx(1 - 0.9**12, abs=0.06)  # and 1 - 0.9**4 without
    assert 3 * training.mean("groups/rescued") / 8 == pytest.approx(0.9**4 - 0.9**12, abs=0.06)


def test_prompts_that_are_always_or_never_solved_come_less_often_and_never_stop_coming():
    training = Training([1.0, 0.5, 0.0] * 8, CURRICULUM, "train.epochs=200").run()
    assert sorted((entry.epoch, entry.row) for entry in training.ledger) == [
        (epoch, row) for epoch in range(200) for row in range(24)
    ]
    assert all(entry.outcome == "trained" for entry in training.ledger if entry.epoch == 0)
    late = Counter(entry.row for entry in training.ledger if entry.outcome == "trained" and entry.epoch >= 100)
    shares = [fmean(late[row] / 100 for row in range(kind, 24, 3)) for kind in range(3)]
    assert shares == [pytest.approx(share, rel=0.15) for share in (1 / RAREST, 0.88, 1 / RAREST)]
    assert len(late) == 24
    assert training.lines[-1]["prompts/always_solved"] >= 8 <= training.lines[-1]["prompts/never_solved"]
    deferred = [entry for entry in training.ledger if entry.outcome == "deferred"]
    assert 0 <= len(deferred) - sum(line["groups/deferred"] for line in training.lines) < 24  # after the last step


def test_a_prompt_that_the_model_begins_to_solve_comes_back():
    training = Training([0.0] * 16, CURRICULUM, "train.steps=120").run(until=40)
    assert training.lines[-1]["prompts/never_solved"] == 16
    training.chances = [0.5] * 16
    assert fmean(line["groups/deferred"] for line in training.run().lines[-40:]) < 3  # where it was 56


@pytest.mark.parametrize("chance", [0.0, 1.0])
@pytest.mark.parametrize("length", ["train.steps=30", "train.epochs=30"])
@pytest.mark.parametrize("staleness", [0, 2])
def test_a_run_ends_although_no_prompt_has_a_signal(chance, length, staleness):
    training = Training([chance], CURRICULUM, RESAMPLE, length, f"max_staleness={staleness}").run()
    assert 30 in (len(training.lines), len(training.ledger))
    assert {line["reward/mean"] for line in training.lines} == {chance}
    with pytest.raises(RunError, match="256 groups in a row were filtered"):
        Training([chance], CURRICULUM, RESAMPLE, FILTER, f"max_staleness={staleness}").run()


@pytest.mark.parametrize(
    "words",
    [
        [CURRICULUM],
        [RESAMPLE],
        [CURRICULUM, RESAMPLE, "max_staleness=2"],
        [CURRICULUM, "train.groups_per_step=1"],
    ],
)
def test_the_mean_reward_is_that_of_all_the_prompts(words):
    training = Training(MIXED, *words, "train.epochs=300").run()
    means = [line["reward/mean"] for line in training.lines]
    allowed = 3 * stdev(means) / len(means) ** 0.5
    assert abs(fmean(means) - fmean(MIXED)) < allowed < 0.025
    assert abs(training.mean("trained/mean") - fmean(MIXED)) > allowed


@pytest.mark.parametrize("draws", [1, 2, 8])
@pytest.mark.parametrize("chance", [1 / RAREST, 0.6])
def test_stopping_at_a_steps_last_draw_leaves_no_bias(draws, chance):
    """With 1 for a drawn prompt and 0 for a deferred one, the mean over the negative binomial must be the chance."""
    expectation = 0.0
    for deferred in range(600):
        probability = comb(deferred + draws - 1, deferred) * chance**draws * (1 - chance) ** deferred
        expectation += probability * mean_over_prompts([1.0] * draws, [0.0] * deferred)
    assert expectation == pytest.approx(chance, abs=1e-9)


def test_with_weights_the_mean_reward_is_that_of_the_mixture():
    training = Training([1.0] * 6 + [0.4] * 6, CURRICULUM, "data.weights=[3,1]", "train.epochs=600").run()
    assert fmean(entry.row < 6 for entry in training.ledger) == 0.75
    assert fmean(entry.row < 6 for entry in training.ledger if entry.outcome == "trained") < 0.4
    assert training.mean("reward/mean") == pytest.approx(0.75 + 0.25 * 0.4, abs=0.015)


def test_beside_filter_groups_the_mean_reward_is_still_that_of_the_groups_that_pass():
    plain, adapting = (
        Training(MIXED, FILTER, "train.epochs=200", *more).run() for more in ([], [CURRICULUM, RESAMPLE])
    )
    assert adapting.mean("reward/mean") == pytest.approx(plain.mean("reward/mean"), abs=0.015)
    assert adapting.mean("trained/mean") < plain.mean("reward/mean") - 0.03


@pytest.mark.parametrize("staleness", [0, 1, 2])
def test_resampling_changes_no_metric_of_the_reward_although_it_puts_hard_prompts_off(staleness):
    words = "train.steps=10", f"max_staleness={staleness}"
    plain, resampling = (Training(MIXED, *words, *more, order=None).run() for more in ([], [RESAMPLE]))
    assert resampling.mean("groups/rescued") > 0
    for key in ("reward/mean", "reward/std", "reward/acc"):
        assert [line[key] for line in resampling.lines] == [line[key] for line in plain.lines]


@pytest.mark.parametrize("words", [[CURRICULUM], [FILTER], [CURRICULUM, RESAMPLE, "max_staleness=2"]])
def test_the_learning_rate_falls_with_the_data_when_epochs_take_fewer_steps(words):
    training = Training(MIXED, *FALLING, "train.epochs=40", *words).run()
    rates = [line["lr"] for line in training.lines]
    assert len(rates) < 0.5 * 40 * len(MIXED) / 8
    assert rates == sorted(rates, reverse=True) and rates[0] == 1 and 0 < rates[-1] < 0.05
    halfway = next(entry.step for entry in training.ledger if entry.epoch == 20 and entry.step)
    assert rates[halfway - 1] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("words", [["train.epochs=2"], ["train.epochs=9", "train.steps=13"], ["train.steps=13"]])
@pytest.mark.parametrize("staleness", [0, 2])
def test_it_falls_evenly_when_every_prompt_is_trained_on(words, staleness):
    training = Training(MIXED, *FALLING, RESAMPLE, f"max_staleness={staleness}", *words).run()
    assert [line["lr"] for line in training.lines] == pytest.approx([1 - done / 13 for done in range(13)])


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 11), st.booleans())
def test_a_synchronous_run_repeats_in_any_order_of_finishing_and_through_a_resume(seed, stop, filtering):
    words = [CURRICULUM, RESAMPLE, f"seed={seed}", "train.steps=12", "train.groups_per_step=4", *[FILTER] * filtering]
    words += [*FALLING, "train.epochs=12"]
    first, second = (Training(MIXED[::5], *words, order=order).run() for order in (1, 2))
    assert (first.waves, first.lines, first.ledger) == (second.waves, second.lines, second.ledger)
    resumed = Training(MIXED[::5], *words).run(until=stop).resume().run()
    assert (first.waves, first.lines, first.ledger) == (resumed.waves, resumed.lines, resumed.ledger)


@given(st.lists(st.sampled_from([-1, 0, 1]), max_size=12))
def test_a_streak_counts_the_latest_groups_that_were_alike(directions):
    record = PromptRecord.empty(2)
    for direction in directions:
        before = record.streak(1)
        record.add(1, direction / 2, direction)
        assert record.streak(1) == (before + direction if direction and before * direction >= 0 else 0)
        assert record.reward(1) == direction / 2
    assert record.streak(0) == 0


def test_the_record_of_two_million_prompts_is_ten_megabytes_of_a_checkpoint(tmp_path):
    record, checkpoints = PromptRecord.empty(2_000_000), Checkpoints(tmp_path)
    for _ in range(200):
        record.add(1_999_999, -0.5, -1)
    with checkpoints.saving(Manifest(identity={}, step=1), "seed: 0", keep=2):
        pass
    assert checkpoints.prompt_record(checkpoints.latest()) is None
    with checkpoints.saving(Manifest(identity={}, step=2), "seed: 0", keep=2) as draft:
        draft.add_prompt_record(record)
    read = checkpoints.prompt_record(checkpoints.latest())
    assert (read.streak(1_999_999), read.reward(1_999_999), read.counts()) == (-127, -0.5, (0, 1))
    file = checkpoints.folder(2) / "prompts.npy"
    assert file.stat().st_size < 10_001_000
    file.write_bytes(file.read_bytes()[:-1])
    assert checkpoints.latest().step == 1


def test_a_run_that_ends_within_its_first_epoch_is_warned(caplog):
    Training([0.5] * 15, CURRICULUM, "train.steps=2")
    assert not caplog.text
    Training([0.5] * 16, CURRICULUM, "train.steps=2")
    assert "algorithm.curriculum will defer nothing" in caplog.text


def test_a_real_run_keeps_its_record_through_a_resume(run):
    words = [run.reward("odd_rows_have_no_signal"), CURRICULUM, RESAMPLE, "train.groups_per_step=6", "max_staleness=0"]
    words.append("train.lr_schedule=linear")
    run.train(*words, "train.epochs=2")
    saved = run.saved_steps()[-1]
    run.train(*words, "train.epochs=5")
    assert run.steps()[-1]["lr"] <= 1e-3 * 2 / len(run.steps())
    ledger = run.lines("ledger")
    assert sorted((line["epoch"], line["row"]) for line in ledger) == [(e, row) for e in range(5) for row in range(12)]
    kinds = {(line["row"] % 2, line["outcome"], line["resamples"]) for line in ledger}
    assert kinds == {(0, "trained", 0), (1, "trained", 2), (1, "deferred", 0)}
    assert run.steps()[saved]["prompts/never_solved"] == 6
    trained = Counter(line["row"] for line in ledger if line["outcome"] == "trained")
    record = np.load(run.dir / f"checkpoints/step-{run.saved_steps()[-1]:06d}/prompts.npy")
    assert record["streak"].tolist() == [-trained[row] * (row % 2) for row in range(12)]
