"""How far training and validation have come, each in a number or two."""

from statistics import fmean

import msgspec
import numpy as np

from tailrace.observe.diagnosis.evidence import Lines, having

_NARROWEST, _WIDEST = 5, 100  # steps in a window


class Headline(msgspec.Struct):
    label: str
    text: str
    note: str
    """Which steps the text is of."""


def training_headlines(lines: Lines) -> list[Headline]:
    """One step's value is mostly noise, so these are means over the first quarter and the last."""
    labels = {"reward/mean": "reward", "distill/kl": "teacher KL"}
    if not having(lines, "reward/mean") and not having(lines, "distill/kl"):  # a policy loss says nothing of progress
        labels = {"loss": "loss", "dpo/accuracy": "pair accuracy"}
    headlines = []
    for key, label in labels.items():
        if steps := having(lines, key):
            width = min(_WIDEST, max(_NARROWEST, len(steps) // 4))
            windows = [steps[:width], steps[-width:]] if len(steps) >= 2 * width else [steps]
            headlines.append(_headline(label, key, windows))
    return headlines


def validation_headlines(lines: Lines) -> list[Headline]:
    labels = {"val/score": "score", "val/kl": "teacher KL"}
    if having(lines, "dpo/accuracy"):
        labels |= {"val/loss": "loss", "val/accuracy": "pair accuracy"}
    elif not having(lines, "reward/mean"):  # where there is one, those names are a scorer's extras
        labels |= {"val/loss": "loss"}
    headlines = []
    for key, label in labels.items():
        if validations := having(lines, key):
            windows = [validations[:1], validations[-1:]] if len(validations) > 1 else [validations]
            headlines.append(_headline(label, key, windows))
    return headlines


def _headline(label: str, key: str, windows: list[Lines]) -> Headline:
    means = [fmean(line[key] for line in window) for window in windows]
    return Headline(label, " → ".join(_told_apart(means)), ", and ".join(map(_steps_of, windows)))


def _told_apart(values: list[float]) -> list[str]:
    """Use three significant digits, or up to six if the values would otherwise look the same."""
    for digits in range(3, 7):
        texts = [np.format_float_positional(value, digits, fractional=False, trim="-") for value in values]
        if len(set(texts)) == len(texts):
            break
    return texts


def _steps_of(window: Lines) -> str:
    first, last = window[0]["step"], window[-1]["step"]
    return f"the mean of steps {first} to {last}" if first < last else f"step {last}"
