"""What limits a run's speed. None of it harms what the model learns."""

from statistics import fmean

from tailrace.config.settings import Settings, is_built_in
from tailrace.observe.diagnosis.evidence import FEWEST_STEPS, Lines, during, having, latest, mean_of, total
from tailrace.observe.diagnosis.findings import Advice, Symptom, decrease, increase

_BEHIND = 0.15  # the difference in idle shares from which one side counts as the slower
_SCALE = ", which `tailrace scale` does for a live run"
_WHY_IT_FORKS = {
    "tools": "the list of tools or the template's options differ from call to call: keep them the same",
    "system": "the system prompt differs from call to call: keep what changes, such as the time, out of it",
    "edited": "the agent changes the model's turns before it sends them back: send each as it came",
    "history": "the agent drops or rewrites earlier messages: only add to them, or do so less often",
    "repeated": "the agent asks the same again, as it may after a reply that it cannot read",
}


def idle_shares(steps: Lines) -> tuple[float, float]:
    """Return the shares of these steps' time in which the trainers, and rollout, had nothing to do."""
    seconds = [line["step_time_s"] for line in steps]
    trainer, rollout = (
        fmean([total(line, key) for line in steps], seconds) for key in ("idle/trainer", "idle/rollout")
    )
    return trainer, rollout


def both_wait(trainer: float, rollout: float, settings: Settings) -> bool:
    """Whether those idle shares point at a stage between the two. With no staleness, one of them is always idle."""
    return trainer + rollout > 1.3 or (settings.max_staleness > 0 and min(trainer, rollout) > 0.4)


def may_call_a_service(settings: Settings) -> bool:
    return bool(settings.reward.judge.base_url) or _has_own_reward(settings)


def bottleneck(steps: Lines, settings: Settings, shared_cores: bool) -> Symptom | None:
    if not (recent := _timed(steps)):
        return None
    trainer, rollout = idle_shares(recent)
    idle = f"{during(recent)} the trainers were idle {trainer:.0%} of the time and rollout {rollout:.0%}"
    overlap = [] if settings.max_staleness else [increase("max_staleness", " to 1, so that the two overlap")]
    if both_wait(trainer, rollout, settings) and (stages := _stages_between(recent, settings)):
        facts = f"The bottleneck is {' or '.join(stages)}: {idle}."
        advice = [way for ways in stages.values() for way in ways]
        if settings.max_staleness and not _calls_are_limited(settings):  # more groups would only queue for the calls
            overlap = [increase("max_staleness", ", so that more groups are under way meanwhile")]
    elif abs(trainer - rollout) < _BEHIND:
        facts, advice = f"Neither side is the bottleneck: {idle}.", []
    else:
        side, faster = ("rollout", _faster_rollout) if trainer > rollout else ("training", _faster_training)
        facts, advice = f"The bottleneck is {side}: {idle}.", faster(recent, settings, shared_cores)
        if shared_cores:
            facts += " It already gets the idle side's cores, so more workers would not help."
    return Symptom("pace", facts, advice + overlap, warning=False)


def waiting_trainers(steps: Lines, settings: Settings) -> Symptom | None:
    """This is the pace of a run whose data gives the responses, so that it has no engine."""
    if not (recent := _timed(steps)):
        return None
    idle, _ = idle_shares(recent)
    if idle <= 2 * _BEHIND:
        facts = f"Training sets the pace: {during(recent)} the trainers were idle {idle:.0%} of the time."
        return Symptom("pace", facts, warning=False)
    stages = _stages_between(recent, settings) or {"reading the rows": []}
    facts = f"The trainers wait for {' or '.join(stages)}: {during(recent)} they were idle {idle:.0%} of the time."
    return Symptom("pace", facts, [way for ways in stages.values() for way in ways], warning=False)


def forks(steps: Lines) -> Symptom | None:
    """An episode's first call cannot fork. One fork in an episode costs little, whatever share of its calls that is."""
    recent = latest(having(steps, "agent/calls"))
    forked, later_calls = mean_of(recent, "agent/forks"), mean_of(recent, "agent/calls").mean - 1
    if not forked.above(max(1, 0.8 * later_calls)):
        return None
    cause = max(_WHY_IT_FORKS, key=lambda cause: mean_of(recent, f"agent/forks/{cause}").mean)
    facts = (
        f"Nearly every call forks: {during(recent)}, {forked.mean / later_calls:.0%} of those after an episode's first "
        f"did, so their histories are computed again. It is mostly because {_WHY_IT_FORKS[cause]}."
    )
    return Symptom("forks", facts, warning=False)


def _timed(steps: Lines) -> Lines:
    """The first step is left out, since it waits for an empty pipeline to fill."""
    timed = having(steps, "step_time_s")
    return latest(timed[1:]) if len(timed) >= FEWEST_STEPS else []


def _stages_between(steps: Lines, settings: Settings) -> dict[str, list[Advice]]:
    """Return what a group can wait for while both sides are idle, with what would shorten each wait."""
    reward, stages = settings.reward, dict[str, list[Advice]]()
    if not settings.supervised:  # there the reward is only for validation
        if reward.judge.base_url:
            stages["the judge"] = _more_calls(settings)
        if _has_own_reward(settings):
            stages["the reward"] = _faster_function(settings)
        elif settings.scorer_is_built_in and not reward.judge.base_url:
            stages["the reward"] = [
                increase("reward.max_concurrent" if _calls_are_limited(settings) else "reward.workers")
            ]
        if reward.model:
            stages["the reward model"] = []
    if settings.distill.teacher:
        stages["the teacher"] = [increase("distill.workers")]
    if settings.generates and settings.multi_turn:
        stages["tools"] = [increase("tools.max_concurrent")]
    if settings.generates and settings.agent.given:
        stages["the agent"] = [increase("agent.max_concurrent")]
    if settings.has_reference and not settings.lora.rank:
        stages["the reference"] = []
    if len(having(steps, "val/prompts")) > 1 + len(steps) / 10:
        stages["validation"] = [increase("train.eval_every")]
    return stages


def _has_own_reward(settings: Settings) -> bool:
    return settings.calls_scorer and not all(map(is_built_in, settings.reward.functions))


def _calls_are_limited(settings: Settings) -> bool:
    """Whether `reward.max_concurrent` is less than the responses that can be waiting for a score."""
    under_way = settings.train.groups_per_step * settings.responses_per_prompt * (settings.max_staleness + 1)
    return (settings.reward.max_concurrent or under_way) < under_way


def _more_calls(settings: Settings) -> list[Advice]:
    """More processes of ours do not make a remote service answer sooner."""
    ways = [Advice("give the service more capacity or a higher rate limit")]
    if _calls_are_limited(settings):
        ways.insert(0, increase("reward.max_concurrent", ", if the service takes more calls at once"))
    return ways


def _faster_function(settings: Settings) -> list[Advice]:
    """The logs do not say whether the user's function computes or waits. A limit on its calls says that it waits."""
    text = "make the function `async def`, if it waits for a remote service one call at a time"
    ways = [Advice(text, "reward.max_concurrent", 1)]
    if not settings.reward.judge.base_url:  # which has had this advice
        ways += _more_calls(settings)
    if not settings.reward.max_concurrent:
        ways.append(increase("reward.workers", ", but only if the function computes and cores are free"))
    return ways


def _faster_rollout(steps: Lines, settings: Settings, shared_cores: bool) -> list[Advice]:
    rollout = settings.rollout
    responses = settings.train.groups_per_step * settings.responses_per_prompt
    if rollout.max_running * rollout.workers < responses:
        why = f", since a step has {responses} responses and a worker takes {rollout.max_running}"
        return [increase("rollout.max_running", why)]
    if not shared_cores:
        return [increase("rollout.workers", _SCALE), *_smaller_images(steps, settings)]
    reuse = increase("train.mini_batches", ", to learn more from each response")
    return [*_smaller_images(steps, settings), _shorter_responses(steps), reuse]


def _faster_training(steps: Lines, settings: Settings, shared_cores: bool) -> list[Advice]:
    train, ways = settings.train, _smaller_images(steps, settings)
    if train.activation_checkpointing:
        ways.append(Advice("set train.activation_checkpointing=false, if memory allows"))
    if train.passes > 1:
        ways.append(decrease("train.passes"))
    if _response_tokens(steps, settings) > train.pass_tokens:
        ways.append(increase("train.micro_batch_tokens", ", if memory allows, so that fewer groups are split"))
    if not shared_cores:
        return [increase("train.workers", _SCALE), *ways]
    return ways or [_shorter_responses(steps), decrease("rollout.group_size")]


def _shorter_responses(steps: Lines) -> Advice:
    """A lower limit helps where a few responses run up to it. If none does it is no use, and if many do it harms."""
    if 0 < mean_of(steps, "response_length/truncated").mean < 0.1:
        return decrease("rollout.max_response_tokens")
    return Advice("ask for shorter responses in the prompt")


def _smaller_images(steps: Lines, settings: Settings) -> list[Advice]:
    image_tokens = mean_of(steps, "image_tokens").mean
    if image_tokens <= _response_tokens(steps, settings):
        return []
    return [Advice(f"shrink a prompt's images from {image_tokens:,.0f} tokens with data.processor_options")]


def _response_tokens(steps: Lines, settings: Settings) -> float:
    """Return the tokens of a group's responses together."""
    return settings.rollout.group_size * mean_of(steps, "response_length/mean").mean
