"""Signs that the model has stopped exploring."""

from tailrace.config.settings import Settings
from tailrace.observe.diagnosis.evidence import (
    FEWEST_STEPS,
    Lines,
    both_ends,
    during,
    having,
    is_solved,
    mean_of,
    mean_reward,
    view_of,
)
from tailrace.observe.diagnosis.findings import Advice, Symptom, decrease, increase


def duplicates(steps: Lines, settings: Settings) -> Symptom | None:
    last = steps[-FEWEST_STEPS:]
    share = mean_of(last, "duplicate_responses")
    if not share.above(0.7):
        return None
    facts = (
        f"Responses have collapsed to one text: {during(last)}, {share.mean:.0%} of the pairs of responses to "
        "different prompts were the same. Read that text."
    )
    advice = [decrease("train.lr"), increase("algorithm.kl_coef")]
    if settings.policy_coef:
        advice.insert(0, Advice("change the reward, if that text does not deserve its score"))
    return Symptom("duplicates", facts, advice, view_of(last), explains=["no_signal"])


def entropy(steps: Lines, settings: Settings) -> Symptom | None:
    """Entropy falls in every run that learns. That does harm only once learning has stopped short."""
    measured = having(steps, "entropy")
    first, last = measured[:FEWEST_STEPS], measured[FEWEST_STEPS:][-FEWEST_STEPS:]
    before, after = mean_of(first, "entropy"), mean_of(last, "entropy")
    # A student's entropy rightly follows its teacher's.
    if not (settings.policy_coef and after.below(min(0.2, before.mean / 5))):
        return None
    facts = f"Entropy has collapsed: it fell from {before.mean:.3g} {during(first)} to {after.mean:.3g} {during(last)}"
    if is_solved(steps, settings):
        return Symptom("entropy", f"{facts}, as the reward neared its highest.", view=view_of(last), warning=False)
    early, late = both_ends(steps[-max(2 * FEWEST_STEPS, len(steps) // 2) :])
    if (mean_reward(late, settings) - mean_reward(early, settings)).above(0):
        return Symptom("entropy", f"{facts}, though the reward is still rising.", view=view_of(last), warning=False)
    advice = [decrease("train.lr"), increase("algorithm.entropy_coef"), increase("rollout.temperature")]
    return Symptom("entropy", f"{facts}, so the model hardly explores.", advice, view_of(last), explains=["no_signal"])
