"""The sign that supervised training, preferences or distillation have gone on for too long."""

from tailrace.config.settings import Settings
from tailrace.observe.diagnosis.evidence import Lines, having
from tailrace.observe.diagnosis.findings import Advice, Symptom, decrease

_LEAST_RISE = 0.01  # a loss close to 0 can double, and mean nothing


def held_out_loss(lines: Lines, settings: Settings) -> Symptom | None:
    if settings.supervised:
        key, name, factor = "val/loss", "loss", 1.1
    elif settings.distill.teacher and not settings.policy_coef:  # a reward may rightly pull away from the teacher
        key, name, factor = "val/kl", "KL to the teacher", 1.5  # it is over new responses each time, so it is noisier
    else:
        return None
    if not (validations := having(lines, key)):
        return None
    best, last = min(validations, key=lambda line: line[key]), validations[-1]
    if last[key] <= max(factor * best[key], best[key] + _LEAST_RISE):
        return None
    facts = (
        f"The held-out {name} has risen, from {best[key]:.4g} at step {best['step']} to {last[key]:.4g} at step "
        f"{last['step']}."
    )
    return Symptom("held_out", facts, [decrease("train.lr"), Advice("stop sooner"), Advice("train on more rows")])
