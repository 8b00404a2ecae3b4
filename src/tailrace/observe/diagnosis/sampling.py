"""Signs that the responses which reach the trainers teach little, or are a biased sample."""

from tailrace.config.settings import GROUP_BASELINES, Settings
from tailrace.observe.diagnosis.evidence import (
    FEWEST_STEPS,
    Estimate,
    Line,
    Lines,
    during,
    is_solved,
    latest,
    mean_of,
    total,
    view_of,
)
from tailrace.observe.diagnosis.findings import Advice, Symptom, decrease, increase
from tailrace.observe.diagnosis.pace import may_call_a_service

_WIDE_GAP, _NOTABLE_GAP = 0.1, 0.05  # bfloat16 alone gives about 0.02


def truncated(steps: Lines, settings: Settings) -> Symptom | None:
    recent = latest(steps)
    share = mean_of(recent, "response_length/truncated")
    if not share.above(0.5) or is_solved(steps, settings):
        return None
    if settings.agent.given:
        facts = f"Most episodes are cut off: {during(recent)}, {share.mean:.0%} ended at a limit."
        advice = [increase("rollout.max_response_tokens", ", which is for each call")]
        advice += [increase("agent.max_calls"), increase("agent.max_context_tokens")]
        if settings.agent.max_tokens:
            advice.append(increase("agent.max_tokens"))
    else:
        limit = settings.rollout.max_response_tokens
        facts = f"Most responses are cut off: {during(recent)}, {share.mean:.0%} reached the limit of {limit} tokens."
        advice = [increase("rollout.max_response_tokens"), Advice("ask for brevity in the prompt")]
        if settings.multi_turn:
            advice.append(decrease("tools.max_output_tokens"))
    return Symptom("truncated", facts, advice, view_of(recent, only="truncated"), explains=["no_signal"])


def unscored(steps: Lines, settings: Settings) -> Symptom | None:
    recent, shares = latest(steps), []
    for line in recent:
        responses = (_groups(line) + total(line, "groups/resamples")) * settings.rollout.group_size
        shares.append(total(line, "reward/timeouts", "reward/errors") / responses)
    if not Estimate.of(shares).above(0.1):
        return None
    timeouts, errors = (sum(total(line, key) for line in recent) for key in ("reward/timeouts", "reward/errors"))
    facts = f"Many responses get no score: {during(recent)}, {timeouts:,} timed out and {errors:,} failed."
    advice = [Advice("mend the first error, which is among the run's warnings")]
    if timeouts > errors:
        limits = {
            "reward.timeout_s": settings.calls_scorer or settings.reward.judge.base_url,
            "tools.timeout_s": settings.tools.environment,
            "agent.timeout_s": settings.agent.given,
        }
        advice = [increase(limit) for limit, applies in limits.items() if applies]
    if may_call_a_service(settings):
        verb = "lower" if settings.reward.max_concurrent else "set"
        advice.append(Advice(f"{verb} reward.max_concurrent, if a service is overloaded", "reward.max_concurrent", -1))
    return Symptom("unscored", facts, advice, view_of(recent, only="unscored"), explains=["no_signal"])


def no_signal(steps: Lines, settings: Settings) -> Symptom | None:
    if not (settings.policy_coef and settings.algorithm.advantage in GROUP_BASELINES):
        return None
    recent, shares = latest(steps), []
    for line in recent:
        scored = total(line, "groups/trained", "groups/filtered") or 1
        shares.append(total(line, "groups/no_signal", "groups/filtered") / scored)
    share = Estimate.of(shares)
    if not share.above(0.7):
        return None
    facts = f"Most groups have no signal: {during(recent)} the responses were all equally right in {share.mean:.0%}."
    if is_solved(steps, settings):
        facts += " Nearly all of them get the full reward, so little is left to learn."
        return Symptom("no_signal", facts, [Advice("train on harder prompts")], view_of(recent), warning=False)
    facts += " The prompts are too easy or too hard, or the reward cannot tell responses apart."
    advice = [increase("rollout.group_size"), increase("rollout.temperature")]
    if not settings.algorithm.filter_groups:
        advice.append(Advice("replace such groups with algorithm.filter_groups"))
    return Symptom("no_signal", facts, advice, view_of(recent))


def logprob_gap(steps: Lines, settings: Settings) -> Symptom | None:
    last = steps[-FEWEST_STEPS:]
    before, after = mean_of(steps[:FEWEST_STEPS], "logprob_gap"), mean_of(last, "logprob_gap")
    grown = after.above(max(_NOTABLE_GAP, 3 * before.mean))
    if not (grown or after.above(_WIDE_GAP)):
        return None
    facts = (
        f"The sampler and the trainer disagree: {during(last)} their log-probabilities differed by {after.mean:.3f} "
        f"a token{f', against {before.mean:.3f} at first' if grown else ''}."
    )
    train = settings.train
    if settings.max_staleness:
        advice = [decrease("train.lr"), decrease("max_staleness")]
    elif settings.algorithm.correction == "ratio" and train.mini_batches * train.passes > 1:
        facts += " That includes what a step's earlier updates changed."
        advice = [decrease("train.lr"), decrease("train.mini_batches" if train.mini_batches > 1 else "train.passes")]
    else:
        facts += " They have the same weights, so the cause is arithmetic."
        advice = [] if settings.model.dtype == "float32" else [Advice("set model.dtype=float32")]
    if settings.algorithm.correction == "none":
        advice.append(Advice("allow for it with algorithm.correction=token"))
    return Symptom("logprob_gap", facts, advice)


def stale(steps: Lines) -> Symptom | None:
    recent = latest(steps)
    share = Estimate.of([total(line, "groups/stale") / _groups(line) for line in recent])
    if not share.above(0.1):
        return None
    facts = (
        f"Many groups are dropped for being slow: {during(recent)}, {share.mean:.0%} were, which biases training "
        "against long responses."
    )
    return Symptom("stale", facts, [increase("max_staleness"), Advice("set train.slow_groups=wait")])


def long_rows(steps: Lines, settings: Settings) -> Symptom | None:
    skipped = total(steps[-1], "prompts/overlong")  # the count begins again at a resume, so the share is never too high
    if skipped <= 0.1 * (skipped + sum(total(line, "groups/trained") for line in steps)):
        return None
    facts = f"Many rows are too long: {skipped:,} were skipped, which favours short ones."
    advice = [increase("data.max_prompt_tokens")]
    if settings.supervised:
        advice.append(increase("rollout.max_response_tokens"))
    return Symptom("long_rows", facts, advice)


def _groups(line: Line) -> float:
    return total(line, "groups/trained", "groups/filtered", "groups/failed", "groups/stale") or 1
