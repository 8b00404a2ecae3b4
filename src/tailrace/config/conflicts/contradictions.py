"""Settings that are each valid, and make no sense together. Every message names both sides."""

from collections.abc import Iterator

from tailrace.config.secrets import spelled_out_in_servers
from tailrace.config.settings import ADVANTAGES, GROUP_BASELINES, PAIR_LOSSES, Settings


def in_training(settings: Settings) -> list[str]:
    if settings.supervised:
        return [*_run(settings), *_supervised(settings), *_responses(settings)]
    return [
        *_run(settings),
        *_algorithm(settings),
        *_adaptive(settings),
        *_distillation(settings),
        *_responses(settings),
    ]


def in_evaluation(settings: Settings) -> list[str]:
    unset = ["data.val is not set: name a file of prompts, as in data.val=test.jsonl"]
    found = [] if settings.data.val else unset
    if settings.supervised:
        found += _supervised(settings)
    if settings.supervised and settings.has_reference:
        found.append(
            f"algorithm.loss={settings.algorithm.loss} compares a model with the one that its run began with, and an "
            "evaluation has only one: set algorithm.loss=simpo, which needs no reference"
        )
    return [*found, *_responses(settings)]


def _supervised(settings: Settings) -> Iterator[str]:
    algorithm = settings.algorithm
    given = f"algorithm={algorithm.name} trains on the data's own responses"
    if algorithm.name == "dpo" and algorithm.loss not in PAIR_LOSSES:
        yield f"{given}, but algorithm.loss is a policy loss: use dpo, ipo or simpo"
    if settings.distill.teacher or settings.distill.response_key:
        yield f"{given}, with no distill.teacher. To distil on them, leave algorithm out and set distill.response_key"
    if settings.agent.given:
        yield f"{given}, so {settings.agent.name} would never run: set {settings.agent.name}=null"
    if algorithm.filter_groups:
        yield f"{given}, which have no rewards for algorithm.filter_groups to compare"
    if algorithm.routing_replay:
        yield f"{given}, so algorithm.routing_replay has no experts to replay"
    if settings.rewarded and not settings.data.val:
        yield f"{given}, so a reward scores only validation, but data.val is not set"
    if settings.data.template_options.get("continue_final_message"):
        yield f"{given}, each turn from its start, so data.template_options.continue_final_message cannot apply"


def _run(settings: Settings) -> Iterator[str]:
    train = settings.train
    if not settings.data.train:
        yield "data.train is not set: name a file of prompts, as in data.train=prompts.jsonl"
    elif (weights := settings.data.weights) and len(weights) != len(settings.data.train):
        yield f"data.weights needs one for each entry of data.train: {len(settings.data.train)}, not {len(weights)}"
    elif weights and not any(weights):
        yield "data.weights are all 0, which leaves nothing of data.train"
    if train.steps is None and train.epochs is None:
        yield "train.steps and train.epochs are both null: set one, or the run would never end"
    if train.publish_every > settings.max_staleness + 1:
        yield (
            f"train.publish_every={train.publish_every} makes tokens up to {train.publish_every - 1} versions "
            f"old, but max_staleness is {settings.max_staleness}: raise max_staleness or publish more often"
        )
    if train.workers % train.shards:
        yield f"train.workers={train.workers} is not a multiple of train.shards={train.shards}, which hold one model"
    if train.mini_batches > train.groups_per_step:
        yield (
            f"train.mini_batches={train.mini_batches} is more than train.groups_per_step={train.groups_per_step}, "
            "and a mini-batch needs at least one group"
        )
    if settings.model.train_vision and settings.lora.rank:
        yield "model.train_vision trains the vision tower's own weights, which lora.rank leaves as they are"


def _algorithm(settings: Settings) -> Iterator[str]:
    algorithm, rollout = settings.algorithm, settings.rollout
    preset = f"(algorithm.name={algorithm.name})"
    if algorithm.loss in PAIR_LOSSES:
        yield f"algorithm.loss={algorithm.loss} compares pairs from the data, and needs algorithm=dpo {preset}"
    if rollout.group_size == 1 and settings.policy_coef and algorithm.advantage in GROUP_BASELINES:
        yield (
            f"rollout.group_size is 1, but algorithm.advantage={algorithm.advantage} {preset} compares the responses "
            "of a group with each other: use at least 2"
        )
    if settings.has_greedy_baseline and settings.agent.given:
        yield (
            f"algorithm.advantage=remax {preset} needs a greedy response, but {settings.agent.name} makes its own "
            "calls: use rloo"
        )
    if algorithm.filter_groups and (settings.responses_per_prompt == 1 or not settings.rewarded):
        other = "rollout.group_size is 1" if settings.rewarded else "reward.function is none"
        yield f"algorithm.filter_groups {preset} keeps the groups whose rewards differ, but {other}"
    if settings.reward.judge.base_url and settings.reward.judge.mode == "rank" and rollout.group_size == 1:
        yield "reward.judge.mode=rank compares the responses of a group with each other, but rollout.group_size is 1"
    if (algorithm.overlong_buffer or 0) > rollout.max_response_tokens:
        yield (
            f"algorithm.overlong_buffer={algorithm.overlong_buffer} is above rollout.max_response_tokens="
            f"{rollout.max_response_tokens}: the buffer is the last part of that limit"
        )
    if algorithm.overlong_buffer and not algorithm.overlong_penalty:
        yield f"algorithm.overlong_buffer={algorithm.overlong_buffer} does nothing: algorithm.overlong_penalty is 0"
    if algorithm.routing_replay and rollout.engine == "vllm":
        yield "algorithm.routing_replay needs the experts that sampled each token, which rollout.engine=vllm keeps"
    if algorithm.kl_reward_coef and not settings.policy_coef:
        other = "distill.task_coef is 0" if settings.rewarded else "reward.function is none"
        yield f"algorithm.kl_reward_coef changes the rewards, but {other}: use algorithm.kl_coef"


def _adaptive(settings: Settings) -> Iterator[str]:
    algorithm = settings.algorithm
    if not settings.rewarded:
        other = "reward.function is none"
    elif settings.distill.teacher:
        other = "distill.teacher teaches from those too"
    elif algorithm.advantage in ADVANTAGES and algorithm.advantage not in GROUP_BASELINES:
        other = f"algorithm.advantage={algorithm.advantage} (algorithm.name={algorithm.name}) learns from those too"
    elif settings.rollout.group_size == 1:
        other = "rollout.group_size is 1"
    else:
        return
    for name in ("curriculum", "resample_unsolved"):
        if getattr(algorithm, name):
            yield f"algorithm.{name} avoids the groups whose rewards are all equal, but {other}"


def _distillation(settings: Settings) -> Iterator[str]:
    distill = settings.distill
    if distill.response_key is None:
        return
    given = f"distill.response_key={distill.response_key} trains on responses from the data"
    if not distill.teacher:
        yield f"{given}, but distill.teacher is not set"
        return
    if settings.policy_coef:
        yield f"{given}, and a reward needs the student's own: set reward.function=none or distill.task_coef=0"
    if not distill.uses_top_k:
        yield f"{given}, but distill.loss={distill.loss} needs the student's own: use reverse_kl, forward_kl or jsd"
    if settings.algorithm.kl_coef:
        yield f"{given}, but algorithm.kl_coef is estimated from the student's own"
    if settings.algorithm.routing_replay:
        yield f"{given}, so algorithm.routing_replay has no experts to replay"
    if settings.multi_turn:
        yield f"{given}, in which tools.functions, tools.mcp and tools.environment would never be called"
    if settings.agent.given:
        yield f"{given}, so {settings.agent.name} would never run"
    if settings.algorithm.filter_groups:
        yield f"{given}, which algorithm.filter_groups would discard when they are all right"


def _responses(settings: Settings) -> Iterator[str]:
    if not (settings.rewarded or settings.distill.teacher or settings.supervised):
        advice = ". For the agent's own rewards, leave reward.function out" if settings.agent.given else ""
        yield f"reward.function is none and distill.teacher is not set, so nothing says which response is good{advice}"
    yield from _reward_parts(settings)
    yield from _agent(settings)
    rollout = settings.rollout
    if rollout.engine != "vllm" and (rollout.vllm or rollout.tensor_parallel > 1):
        yield f"rollout.{'vllm' if rollout.vllm else 'tensor_parallel'} needs rollout.engine=vllm"
    for name in ("functions", "mcp"):
        if getattr(settings.tools, name) and settings.tools.max_turns == 1:
            yield f"tools.max_turns is 1, which leaves no turn in which to read what tools.{name} return"
    for secret in spelled_out_in_servers(settings):
        yield f"{secret} looks like a secret: put it in an environment variable, and write ${{NAME}} in its place"
    if settings.reward.kwargs and settings.reward.function is None and settings.tools.environment:
        yield "reward.kwargs does nothing: reward.function is not set, so tools.environment gives the rewards"
    if settings.eval.group_size > 1 and not settings.eval.temperature and not settings.episodes_differ:
        yield (
            f"eval.group_size={settings.eval.group_size} asks for several responses, but eval.temperature is 0, "
            "so they would all be the same"
        )


def _agent(settings: Settings) -> Iterator[str]:
    agent = settings.agent
    if agent.function is not None and agent.command is not None:
        yield "agent.function and agent.command are both set, and a run has one agent: set the other to null"
    if agent.given and settings.multi_turn:
        yield f"{agent.name} runs its own tools, so those under tools would never be called: leave out one or the other"
    if agent.given and settings.data.template_options.get("continue_final_message"):
        yield f"{agent.name} writes its own calls, so data.template_options.continue_final_message cannot apply"


def _reward_parts(settings: Settings) -> Iterator[str]:
    reward, function = settings.reward, settings.reward.function
    for name in ("model", "rubric"):
        if reward.judge.base_url and not (getattr(reward.judge, name) or "").strip():
            yield f"reward.judge.base_url is set, but reward.judge.{name} is not"
    if isinstance(function, list) and "none" in function:
        yield "reward.function has none in its list: leave it out"
    if isinstance(function, dict) and "none" in function.values() and not reward.has_judge_or_model:
        yield "reward.function is none for a data_source, but neither reward.judge nor reward.model scores those rows"
    if reward.weights and isinstance(function, dict):
        yield "reward.weights is for a list of functions, but reward.function is a mapping"
    elif reward.weights and function not in (None, "none") and len(reward.weights) != len(reward.functions):
        yield (
            f"reward.weights has {len(reward.weights)} numbers, but reward.function has {len(reward.functions)} "
            "function(s). The judge and the reward model have reward.judge.weight and reward.model_weight"
        )
    elif reward.weights and function is None:
        yield "reward.weights has a number for each function, but reward.function is not set"
    weights = list(reward.weights or [1.0] * len(reward.functions))
    weights += [1.0] if function is None and (settings.tools.environment or settings.agent.given) else []
    weights += [reward.judge.weight] if reward.judge.base_url else []
    weights += [reward.model_weight] if reward.model else []
    if weights and not any(weights):
        yield "every part of the reward has the weight 0: see reward.weights, reward.judge.weight, reward.model_weight"
