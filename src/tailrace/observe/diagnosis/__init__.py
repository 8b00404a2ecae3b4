"""What the logged steps say about a run, in words, and what would help. docs/diagnosis.md lists the findings."""

from tailrace.config.settings import Settings
from tailrace.observe.diagnosis import collapse, overfitting, pace, reward_hacking, sampling
from tailrace.observe.diagnosis.evidence import FEWEST_STEPS, Lines
from tailrace.observe.diagnosis.findings import Finding, Symptom, reconcile

__all__ = ["FEWEST_STEPS", "Finding", "diagnose"]


def diagnose(lines: Lines, settings: Settings, *, shared_cores: bool, since: int = 0) -> list[Finding]:
    """Return the findings, the most important first.

    `shared_cores` says that all the workers compute on one CPU, where an idle one lends its cores. `since` is the first
    step that was taken with these settings. Earlier ones may have had another reward or other validation prompts.
    """
    lines = [line for line in lines if (line["step"] or 0) >= since]
    steps = [line for line in lines if line["step"]]
    if len(steps) < FEWEST_STEPS:
        return []
    symptoms: list[Symptom | None] = []
    if settings.generates and settings.policy_coef:
        symptoms += [
            reward_hacking.accuracy_gap(lines, steps, settings),
            reward_hacking.validation_gap(lines, steps, settings),
            reward_hacking.length_bias(steps),
        ]
    symptoms.append(overfitting.held_out_loss(lines, settings))
    if settings.generates:
        symptoms += [
            collapse.duplicates(steps, settings),
            collapse.entropy(steps, settings),
            sampling.truncated(steps, settings),
            sampling.unscored(steps, settings),
            sampling.no_signal(steps, settings),
            sampling.logprob_gap(steps, settings),
            sampling.stale(steps),
            pace.bottleneck(steps, settings, shared_cores),
            pace.forks(steps),
        ]
    else:
        symptoms += [sampling.long_rows(steps, settings), pace.waiting_trainers(steps, settings)]
    return reconcile(symptom for symptom in symptoms if symptom)
