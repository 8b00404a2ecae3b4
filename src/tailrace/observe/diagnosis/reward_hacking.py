"""Signs that the model is learning to please the reward, and not to do the task."""

import math

from tailrace.config.settings import Settings
from tailrace.observe.diagnosis.evidence import (
    FEWEST_STEPS,
    MOST_STEPS,
    Estimate,
    Line,
    Lines,
    both_ends,
    during,
    having,
    is_solved,
    latest,
    mean_of,
    mean_reward,
    total,
    view_of,
)
from tailrace.observe.diagnosis.findings import Advice, Symptom, increase

_ALL, _FINISHED = "length_correlation/all", "length_correlation/finished"
_READ_THE_BEST = "Read the best-scored responses."
_MEND_THE_REWARD = Advice("change the reward, if they do not deserve their scores")


def accuracy_gap(lines: Lines, steps: Lines, settings: Settings) -> Symptom | None:
    """Validation has the same reward, so a gamed one rises there too. Only the scorer's own `acc` then tells."""
    early, late = both_ends(having(steps, "reward/acc"))
    before, after = mean_reward(early, settings), mean_reward(late, settings)
    if not (after - before).above(0.25 * _spread(early, late), errors=3):
        return None
    accuracy_before, accuracy_after = mean_of(early, "reward/acc"), mean_of(late, "reward/acc")
    gain = accuracy_after - accuracy_before
    if gain.above(0) or not gain.below(0.1) or is_solved(steps, settings):
        return None
    if settings.algorithm.filter_groups:  # which holds a step's accuracy near a half, so validation has to agree
        validations = having(lines, "val/acc")
        if len(validations) < 2 or validations[-1]["val/acc"] - validations[0]["val/acc"] >= 0.1:
            return None
    facts = (
        f"The reward is rising, and accuracy is not: the reward went from {before.mean:.3g} {during(early)} to "
        f"{after.mean:.3g} {during(late)}, and accuracy from {accuracy_before.mean:.3g} to {accuracy_after.mean:.3g}. "
        f"This may be reward hacking. {_READ_THE_BEST}"
    )
    return Symptom("accuracy_gap", facts, [_MEND_THE_REWARD], view_of(late, sort="-reward"), explains=["no_signal"])


def validation_gap(lines: Lines, steps: Lines, settings: Settings) -> Symptom | None:
    """Look at the whole run, and then at its later half, since validation may have risen at first."""
    validations = having(lines, "val/score")
    if len(validations) < 2:
        return None
    last = validations[-1]
    for first in (validations[0], validations[(len(validations) - 1) // 2]):
        early, late = both_ends([line for line in steps if first["step"] < line["step"] <= last["step"]])
        before, after, spread = mean_reward(early, settings), mean_reward(late, settings), _spread(early, late)
        rise, gain = after - before, _score(last, spread) - _score(first, spread)
        # Until then, sampled responses may only be catching up with validation's greedy ones.
        overtaken = after.above(last["val/score"])
        if rise.above(0.1 * spread, errors=3) and overtaken and gain.mean < rise.mean / 4 and gain.below(rise.mean / 2):
            facts = (
                f"The training reward is rising, and validation is not following: the reward went from "
                f"{before.mean:.3g} {during(early)} to {after.mean:.3g} {during(late)}, and validation from "
                f"{first['val/score']:.3g} at step {first['step']} to {last['val/score']:.3g} at step {last['step']}. "
                f"This may be reward hacking or overfitting. {_READ_THE_BEST}"
            )
            advice = [_MEND_THE_REWARD, Advice("train on more prompts"), increase("algorithm.kl_coef")]
            return Symptom("validation_gap", facts, advice, view_of(late, sort="-reward"), explains=["no_signal"])
    return None


def length_bias(steps: Lines) -> Symptom | None:
    """Cut-off responses are no evidence that shorter is better, since a reward may rightly give them nothing."""
    recent, measured = latest(steps), having(steps, _ALL)
    truncated = mean_of(recent, "response_length/truncated").mean
    windows = [(latest(measured), _ALL, 1), (latest(having(steps, _FINISHED)), _FINISHED, -1)]
    # Once the model has learned to write up to the limit, or to get the full reward, only earlier steps show why.
    if truncated > 0.5 or len(having(recent, _ALL)) < len(recent) / 2:
        blocks = [measured[start : start + MOST_STEPS] for start in range(0, len(measured), MOST_STEPS)]
        windows += [(window, _ALL, 1) for window in (measured[:FEWEST_STEPS], *blocks)]
    for window, key, sign in windows:
        correlation = Estimate.of([sign * line[key] for line in window])
        if correlation.mean >= 0.7 and correlation.above(0.5, errors=3):
            first, last = (mean_of(end, "response_length/mean").mean for end in (steps[:FEWEST_STEPS], recent))
            cut_off = f", and {truncated:.0%} of them are cut off" if truncated > 0.5 else ""
            facts = (
                f"The reward follows length: {during(window)} the {'longer' if sign > 0 else 'shorter'} responses to a "
                f"prompt scored higher, with a correlation of {sign * correlation.mean:.2f}. Responses had "
                f"{first:,.0f} tokens at first and have {last:,.0f} now{cut_off}. This may be reward hacking. Read the "
                f"{'longest' if sign > 0 else 'shortest'}."
            )
            view = view_of(recent, sort="-tokens" if sign > 0 else "tokens")
            explains = ["no_signal", "truncated"] if sign > 0 else ["no_signal"]
            return Symptom("length", facts, [_MEND_THE_REWARD], view, explains=explains)
    return None


def _spread(early: Lines, late: Lines) -> float:
    """Return the standard deviation of one response's reward. Rewards have any scale, so thresholds are in this."""
    return max(mean_of(early, "reward/std").mean, mean_of(late, "reward/std").mean)


def _score(validation: Line, spread: float) -> Estimate:
    """A few prompts that all score the same have a standard error of 0, and runs of release 0.1.0 log none."""
    expected_error = spread / math.sqrt(total(validation, "val/prompts") or 1)
    return Estimate(validation["val/score"], max(total(validation, "val/stderr"), expected_error))
