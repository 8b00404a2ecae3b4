"""Settings that were chosen and can have no effect, so that the run would not be the one that the user believes.

Three kinds are let through, because they mislead nobody:

- A value that is the default or the preset's, or that comes from a run's config.yaml.
- A leftover of a feature that was switched off on purpose, as in `recipe.yaml lora.rank=0`.
- A limit that is never reached, such as `reward.timeout_s` with no reward. These have no rule here.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from operator import attrgetter

from tailrace.config.settings import (
    ADVANTAGES,
    LOSSES,
    PRESETS,
    UNCLIPPED_LOSSES,
    AgentSettings,
    AlgorithmSettings,
    DistillSettings,
    EvalSettings,
    JudgeSettings,
    MooncakeSettings,
    RayStorageSettings,
    SandboxSettings,
    Settings,
    ToolSettings,
    is_built_in,
)

_NO_TEACHER = [name for name in DistillSettings.model_fields if name not in ("teacher", "response_key")]
_NO_TOOLS = [name for name in ToolSettings.model_fields if name not in ("functions", "mcp", "environment")]
_NO_AGENT = [name for name in AgentSettings.model_fields if name not in ("function", "command")]
_NO_JUDGE = [name for name in JudgeSettings.model_fields if name != "base_url"]
_CLIPS = ["clip_low", "clip_high"]
_READ_BY_LOSSES = {
    "clip_dual": ("ppo",),
    "sapo_temperatures": ("sapo",),
    "cov_fraction": ("clip_cov", "kl_cov"),
    "cov_bounds": ("clip_cov",),
    "cov_kl_coef": ("kl_cov",),
}
_GAE = ["gae_lambda", "value_coef", "value_clip", "value_lr_factor"]
_SAMPLING = ["temperature", "top_k", "top_p"]
_ENGINE = ["engine", "tensor_parallel", "vllm", "stop", "max_running", "kv_tokens", "prefill_tokens"]


@dataclass(frozen=True)
class Unused:
    """Settings of one section that this run never reads."""

    section: str
    names: Iterable[str]
    reason: str
    choices: tuple[str, ...] = ()
    """The keys that choose something else in their place. A later source that gives one leaves the settings over."""
    switches: tuple[str, ...] = ()
    """The keys that switch their feature off. These do so from the same source too."""
    even_defaults: bool = False
    """Whether naming one at all shows that the user counts on the feature."""


def in_training(settings: Settings) -> dict[str, str]:
    """Return a message for each such setting, by its key."""
    return _misleading(settings, _training_rules(settings)) | _own_loss(settings)


def unused_in_training(settings: Settings) -> set[str]:
    """Return the keys of the settings that this run never reads, whether or not they were chosen."""
    return {f"{rule.section}.{name}" for rule in _training_rules(settings) for name in rule.names}


def in_evaluation(settings: Settings) -> dict[str, str]:
    """Return the same for `tailrace eval`, which takes a training run's settings and ignores most of them."""
    rules, layers = list(_scoring(settings)), settings.origins.layers
    if not settings.distill.teacher:
        # What comes with the settings of a training run, or of an evaluation, is that run's own.
        theirs = ("data.train", "train.", "algorithm.", "eval.")
        last = max((layer for key, layer in layers.items() if key.startswith(theirs)), default=-1)
        later = [name for name in _SAMPLING if layers.get(f"rollout.{name}", -1) > last]
        rules.append(Unused("rollout", later, "evaluation samples by eval.temperature, eval.top_k and eval.top_p"))
    return _misleading(settings, rules)


def _training_rules(settings: Settings) -> list[Unused]:
    own = (_supervised,) if settings.supervised else (_policy, _algorithm)
    return [rule for part in (_features, _storage, _layout, *own, _distillation, _scoring) for rule in part(settings)]


def _layout(settings: Settings) -> Iterator[Unused]:
    algorithm, by_name = settings.algorithm, ("algorithm.name",)
    if algorithm.name != "sft":
        yield Unused("data", ["completion_key"], f"algorithm is {algorithm.name}, and not sft", choices=by_name)
    if algorithm.name != "dpo":
        reason = f"algorithm is {algorithm.name}, and not dpo"
        yield Unused("algorithm", ["beta", "simpo_gamma"], reason, choices=by_name)
    elif algorithm.loss != "simpo":
        reason = f"algorithm.loss is {algorithm.loss}, and not simpo"
        yield Unused("algorithm", ["simpo_gamma"], reason, choices=("algorithm.loss",))


def _supervised(settings: Settings) -> Iterator[Unused]:
    name, by_name = settings.algorithm.name, ("algorithm.name",)
    reason = f"algorithm={name} trains on the data's own responses"
    read = {"name", "beta", "simpo_gamma", "router_loss_coef", "aggregation" if name == "sft" else "loss"}
    yield Unused("algorithm", [key for key in AlgorithmSettings.model_fields if key not in read], reason, by_name)
    yield Unused("rollout", ["group_size", *_SAMPLING], reason, by_name)
    yield Unused("train", ["publish_every", "weight_broadcast", "slow_groups"], reason, by_name)
    yield Unused("reward", ["missing", "replicas"], reason, by_name)
    if not settings.validation_generates:
        reason += ", and validation generates only if a reward is named"
        choices = (*by_name, "reward.function")
        yield Unused("rollout", _ENGINE, reason, choices)
        yield Unused("eval", EvalSettings.model_fields, reason, choices)
        yield Unused("reward", ["kwargs"], reason, choices)
        yield Unused("data", ["answer_key"], reason, choices)


def _features(settings: Settings) -> Iterator[Unused]:
    if not settings.lora.rank:
        yield Unused("lora", ["alpha", "targets"], "lora.rank is not set", switches=("lora.rank",), even_defaults=True)
    if not settings.data.val:
        yield Unused("eval", EvalSettings.model_fields, "data.val is not set", switches=("data.val",))
        yield Unused("train", ["keep_best"], "data.val is not set", switches=("data.val",))
    if len(settings.data.train) == 1:
        yield Unused("data", ["weights"], "data.train has only one entry")
    if settings.train.lr_schedule == "constant":
        yield Unused("train", ["min_lr_ratio"], "train.lr_schedule is constant", switches=("train.lr_schedule",))
    if not settings.log.prometheus_port:
        reason = "log.prometheus_port is not set"
        yield Unused("log", ["prometheus_host"], reason, switches=("log.prometheus_port",))


def _storage(settings: Settings) -> Iterator[Unused]:
    backend, by_backend = settings.storage.backend, ("storage.backend",)
    if backend != "units":
        reason = f"storage.backend is {backend}, which has no storage workers"
        yield Unused("storage", ["workers", "shared_memory"], reason, by_backend)
    for other, names in {"mooncake": MooncakeSettings.model_fields, "ray": RayStorageSettings.model_fields}.items():
        if backend != other:
            yield Unused(f"storage.{other}", names, f"storage.backend is {backend}", by_backend)
    if settings.launcher == "ray":
        yield Unused("storage.ray", ["address"], "launcher=ray keeps samples on its own cluster", ("launcher",))


def _scoring(settings: Settings) -> Iterator[Unused]:
    if not settings.rewarded:
        yield Unused("reward", ["kwargs", "missing"], "reward.function is none", choices=("reward.function",))
    if not settings.reward.functions:
        yield Unused("reward", ["kwargs", "weights"], "reward.function names no function", choices=("reward.function",))
    if not settings.reward.judge.base_url:
        yield Unused("reward.judge", _NO_JUDGE, "reward.judge.base_url is not set", switches=("reward.judge.base_url",))
    if not settings.reward.model:
        yield Unused("reward", ["model_weight"], "reward.model is not set", switches=("reward.model",))
    functions = settings.reward.functions if settings.calls_scorer else []
    may_score_code = any(not is_built_in(function) or function in (None, "code") for function in functions)
    if not (may_score_code or "python" in settings.tools.functions):
        reason = "reward.function names nothing that runs code, and tools.functions does not have python"
        yield Unused("sandbox", SandboxSettings.model_fields, reason, choices=("reward.function", "tools.functions"))
    if not settings.multi_turn:
        reason = "neither tools.functions nor tools.environment is set, nor tools.mcp"
        yield Unused("tools", _NO_TOOLS, reason, switches=("tools.functions", "tools.mcp", "tools.environment"))
    if not settings.agent.given:
        reason = "neither agent.function nor agent.command is set"
        yield Unused("agent", _NO_AGENT, reason, switches=("agent.function", "agent.command"))
    own_temperature = settings.agent.given and not settings.agent.ignore_sampling
    if not (settings.eval.temperature or own_temperature):
        reason = "eval.temperature is 0, which is greedy"
        yield Unused("eval", ["top_k", "top_p"], reason, switches=("eval.temperature",))


def _policy(settings: Settings) -> Iterator[Unused]:
    if settings.policy_coef:
        return
    names = ["advantage", "loss", *_CLIPS, *_READ_BY_LOSSES, "gamma", *_GAE, "overlong_penalty", "overlong_buffer"]
    if settings.distill.loss != "k1":  # which is trained as a policy loss
        names += ["correction", "correction_cap", "rejection", "centering_top_k", "mask_replay"]
    if PRESETS[settings.algorithm.name].keys() <= set(names):
        names.append("name")
    cause = "distill.task_coef is 0" if settings.rewarded else "reward.function is none"
    reason = f"{cause}, so there is no policy loss"
    yield Unused("algorithm", names, reason, choices=("reward.function",), switches=("distill.task_coef",))


def _algorithm(settings: Settings) -> Iterator[Unused]:
    algorithm = settings.algorithm
    if not settings.has_reference:
        switches = ("algorithm.kl_coef", "algorithm.kl_reward_coef")
        yield Unused("algorithm", ["kl_estimator"], "algorithm.kl_coef is 0", switches=switches)
    by_correction = ("algorithm.correction", "algorithm.name")
    if not algorithm.has_weights:
        reason = f"algorithm.correction is {algorithm.correction}, which has no weights"
        yield Unused("algorithm", ["correction_cap"], reason, choices=by_correction)
    if not algorithm.centers_scores:
        reason = f"algorithm.correction is {algorithm.correction}, which does not center the scores"
        yield Unused("algorithm", ["centering_top_k"], reason, choices=by_correction)
    if not settings.may_truncate:
        reason = "neither rollout.top_k nor rollout.top_p is set"
        by_truncation = ("rollout.top_k", "rollout.top_p", "agent.ignore_sampling")
        yield Unused("algorithm", ["mask_replay"], reason, switches=by_truncation)
    if settings.train.epochs == 1 and not settings.data.weights:
        yield Unused("algorithm", ["curriculum"], "train.epochs is 1, so no prompt comes again", ("train.epochs",))
    if not settings.policy_coef:
        return
    by_loss = ("algorithm.loss", "algorithm.name")
    if algorithm.loss not in LOSSES:
        yield Unused("algorithm", _CLIPS, "algorithm.loss is your own, and is not clipped for you", choices=by_loss)
    elif algorithm.loss in UNCLIPPED_LOSSES:
        yield Unused("algorithm", _CLIPS, f"algorithm.loss is {algorithm.loss}, which has no clip", choices=by_loss)
    loss = algorithm.loss if algorithm.loss in LOSSES else "your own"
    for name, readers in _READ_BY_LOSSES.items():
        if loss not in readers:
            reason = f"algorithm.loss is {loss}, and not {' or '.join(readers)}"
            yield Unused("algorithm", [name], reason, choices=by_loss)
    advantage = algorithm.advantage if algorithm.advantage in ADVANTAGES else "your own"
    by_advantage = ("algorithm.advantage", "algorithm.name")
    if advantage != "gae":
        yield Unused("algorithm", _GAE, f"algorithm.advantage is {advantage}, and not gae", choices=by_advantage)
    if advantage not in ("gae", "reinforce_plus_plus"):
        reason = f"algorithm.advantage is {advantage}, and only gae and reinforce_plus_plus discount"
        yield Unused("algorithm", ["gamma"], reason, choices=by_advantage)


def _distillation(settings: Settings) -> Iterator[Unused]:
    distill = settings.distill
    if not distill.teacher:
        reason = "distill.teacher is not set"
        yield Unused("distill", _NO_TEACHER, reason, switches=("distill.teacher",), even_defaults=True)
        return
    if not distill.uses_top_k:
        reason = f"distill.loss is {distill.loss}, which reads the sampled token alone"
        yield Unused("distill", ["top_k"], reason, choices=("distill.loss",))
    if distill.loss != "jsd":
        yield Unused("distill", ["jsd_beta"], f"distill.loss is {distill.loss}, and not jsd", choices=("distill.loss",))
    if distill.task_coef and not settings.rewarded:
        yield Unused("distill", ["task_coef"], "reward.function is none", choices=("reward.function",))
    if distill.response_key is not None:
        reason = "distill.response_key takes the responses from the data"
        yield Unused("rollout", ["top_k", "top_p"], reason, choices=("distill.response_key",))
        if not settings.data.val:
            yield Unused("rollout", ["stop"], reason, choices=("distill.response_key",), switches=("data.val",))


def _own_loss(settings: Settings) -> dict[str, str]:
    """Refuse it wherever it came from, since beside responses from the data it reads as supervised training."""
    column, key = settings.distill.response_key, "algorithm.loss"
    recorded = {key, "distill.response_key"} <= settings.origins.recorded
    if column is None or settings.algorithm.loss in LOSSES or recorded:
        return {}
    return {
        key: f"{key} does nothing, since it is a policy loss, and with distill.response_key={column} only distill.loss "
        "trains on the responses"
    }


def _misleading(settings: Settings, rules: Iterable[Unused]) -> dict[str, str]:
    messages: dict[str, str] = {}
    for rule in rules:
        for key in (f"{rule.section}.{name}" for name in rule.names):
            if _counts_on(settings, key, rule) and not _left_over(settings, key, rule):
                messages.setdefault(key, f"{key} does nothing, since {rule.reason}")
    return messages


def _counts_on(settings: Settings, key: str, rule: Unused) -> bool:
    if key not in settings.origins.layers or key in settings.origins.recorded:
        return False
    read = attrgetter(key)
    if key == "algorithm.name":
        return bool(read(settings) != read(Settings()))
    return rule.even_defaults or read(settings) not in (read(Settings()), read(_preset(settings.algorithm.name)))


def _left_over(settings: Settings, key: str, rule: Unused) -> bool:
    layers = settings.origins.layers
    replaced = any(layers.get(choice, -1) > layers[key] for choice in rule.choices)
    return replaced or any(layers.get(switch, -1) >= layers[key] for switch in rule.switches)


@cache
def _preset(name: str) -> Settings:
    return Settings.model_validate({"algorithm": {"name": name}})
