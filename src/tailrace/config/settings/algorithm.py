"""The settings of what is optimised, and the presets."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_validator,
)

from tailrace.config.settings.fields import Amount, Code, Count, Fraction, Location, Positive, Section, Weight, Whole

GROUP_BASELINES = ("grpo", "dr_grpo", "rloo", "reinforce_plus_plus_baseline", "gpg")
ADVANTAGES = (*GROUP_BASELINES, "reinforce_plus_plus", "gae", "remax")
LOSSES = ("ppo", "gspo", "cispo", "sapo", "gmpo", "reinforce", "clip_cov", "kl_cov")
UNCLIPPED_LOSSES = ("sapo", "reinforce", "kl_cov")
PAIR_LOSSES = ("dpo", "ipo", "simpo")
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"clip_high": 0.28, "clip_dual": 10.0, "filter_groups": True, "overlong_penalty": 1.0},
    "dr_grpo": {"advantage": "dr_grpo", "aggregation": "seq-mean-token-sum-norm"},
    "rloo": {"advantage": "rloo"},
    "reinforce_plus_plus": {"advantage": "reinforce_plus_plus"},
    "gspo": {"loss": "gspo", "aggregation": "seq-mean-token-mean", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0, "correction": "ratio"},
    "ppo": {"advantage": "gae"},
    "sapo": {"loss": "sapo", "aggregation": "seq-mean-token-mean"},
    "gmpo": {"loss": "gmpo", "aggregation": "seq-mean-token-mean", "clip_low": 0.4, "clip_high": 0.4},
    "gpg": {"advantage": "gpg", "loss": "reinforce"},
    "remax": {"advantage": "remax"},
    "sft": {},
    "dpo": {"loss": "dpo"},
}
# The defaults in other sections that the algorithms which sample nothing change.
_LONG_ROWS = {"data": {"max_prompt_tokens": 4096}, "rollout": {"max_response_tokens": 2048}}
SUPERVISED: dict[str, dict[str, dict[str, Any]]] = {
    "sft": _LONG_ROWS | {"train": {"lr": 2e-5}},
    "dpo": _LONG_ROWS | {"train": {"lr": 1e-6}},
}


def _one_of(names: tuple[str, ...]) -> BeforeValidator:
    def check(value: Any) -> Any:
        if isinstance(value, str) and ":" not in value and value not in names:
            raise ValueError("Input should be a built-in one, or name your own function")
        return value

    return BeforeValidator(check)


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("the lower bound comes first")
    return bounds


def _rejection_rules(rules: dict[str, Any]) -> dict[str, Any]:
    for name, bound in rules.items():
        if not re.fullmatch(r"(token|seq_sum|seq_mean)_k[123]|seq_max_k[23]", name):
            raise ValueError("a name is token_, seq_sum_ or seq_mean_ and then k1, k2 or k3; or seq_max_k2 or _k3")
        if isinstance(bound, tuple) and not name.endswith("k1"):
            raise ValueError(f"{name} has only an upper bound")
        if isinstance(bound, tuple):
            _ascending(bound)
        elif name.endswith("k1") and bound < 1:
            raise ValueError(f"one number b for {name} stands for [1 / b, b], so it should be at least 1")
    return rules


class AlgorithmSettings(Section):
    name: Literal[
        "grpo",
        "dapo",
        "dr_grpo",
        "rloo",
        "reinforce_plus_plus",
        "gspo",
        "cispo",
        "ppo",
        "sapo",
        "gmpo",
        "gpg",
        "remax",
        "sft",
        "dpo",
    ] = "grpo"
    """A preset, which changes the defaults below. `sft` and `dpo` train on the data's own responses."""
    advantage: Annotated[Code, _one_of(ADVANTAGES)] = "grpo"
    """`grpo`, `dr_grpo`, `rloo`, `gpg`, `remax`, `reinforce_plus_plus`, `reinforce_plus_plus_baseline`, `gae` or `file.py:name`."""  # noqa: E501
    loss: Annotated[Code, _one_of((*LOSSES, *PAIR_LOSSES))] = "ppo"
    """`ppo`, `gspo`, `cispo`, `sapo`, `gmpo`, `reinforce`, `clip_cov`, `kl_cov` or `file.py:name`. With `algorithm=dpo`, it is `dpo`, `ipo` or `simpo`."""  # noqa: E501
    beta: Positive | None = None
    """The scale of a pair's margin under `algorithm=dpo`. By default 0.1, or 2 for `simpo`."""
    simpo_gamma: Amount = 0.5
    """The margin that `simpo` aims for."""
    aggregation: Literal[
        "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
    ] = "token-mean"
    """How the tokens' losses become one number."""
    clip_low: Fraction = 0.2
    """The importance ratio is clipped at 1 - `clip_low` from below; in `gmpo`, at exp(-`clip_low`)."""
    clip_high: Amount = 0.2
    """The importance ratio is clipped at 1 + `clip_high` from above; in `gmpo`, at exp(`clip_high`)."""
    clip_dual: Annotated[Amount, Field(gt=1)] = 3.0
    """In the `ppo` loss, a penalised token whose importance ratio is above this is left alone."""
    sapo_temperatures: tuple[Positive, Positive] = (1.0, 1.05)
    """How fast the `sapo` loss's gradient fades as the ratio leaves 1, for a positive and for a negative advantage."""
    cov_fraction: Annotated[Positive, Field(le=1)] = 2e-4
    """The share of an update's tokens, and at least one, that the `clip_cov` and `kl_cov` losses restrain."""
    cov_bounds: Annotated[tuple[Weight, Weight], AfterValidator(_ascending)] = (1.0, 5.0)
    """`clip_cov` draws them from the tokens whose covariance of advantage and log-probability is between these."""
    cov_kl_coef: Amount = 0.1
    """Weight of the penalty that `kl_cov` puts on them."""
    correction: Literal["token", "sequence", "score_centering", "token_score_centering", "ratio", "none"] = "token"
    """How the sampler's lag is allowed for: by a weight (decoupled PPO), centering, both, or in the clipped ratio."""
    correction_cap: Positive = 2.0
    """The highest weight under `token`, `sequence` and `token_score_centering` correction."""
    rejection: Annotated[dict[str, Positive | tuple[Positive, Positive]], AfterValidator(_rejection_rules)] = {}
    """Rejection sampling: a token gets no policy loss if its lag is out of bounds, as in `{token_k1: [0.5, 2]}`."""
    centering_top_k: Count | None = None
    """How many of the sampler's likeliest tokens score centering reads. By default `rollout.top_k` up to 256, or 32."""
    mask_replay: bool = True
    """Under top-k or top-p, normalise the policy's probabilities over the tokens that the sampler kept."""
    filter_groups: bool = False
    """Replace groups whose responses are all equally right, so that every group in a step has a signal."""
    resample_unsolved: Whole = 0
    """A group whose responses are all equally wrong is sampled again, up to this many times."""
    curriculum: bool = False
    """From the second epoch on, draw less often the prompts that are always or never solved."""
    overlong_penalty: Amount = 0.0
    """What a response of `rollout.max_response_tokens` loses of its reward. 1 if only the buffer is set."""
    overlong_buffer: Count | None = None
    """The penalty rises from 0 over this many tokens before that limit; by default, a fifth of it."""
    kl_coef: Amount = 0.0
    """Weight in the loss of the KL divergence from the model that the run began with."""
    kl_estimator: Literal["k1", "k2", "k3", "abs"] = "k3"
    """The estimator of that term."""
    kl_reward_coef: Amount = 0.0
    """Weight of the same divergence, by k1, as a penalty on each token's reward."""
    entropy_coef: Amount = 0.0
    """Weight of the entropy bonus."""
    gamma: Fraction = 1.0
    """Discount for each token, in `gae` and `reinforce_plus_plus`."""
    gae_lambda: Fraction = 1.0
    """1 relies on the rewards alone, and 0 on the next token's value alone."""
    value_coef: Positive = 0.5
    """Weight of the value head's loss under `gae`."""
    value_clip: Positive = 0.5
    """A value is pushed no further once it has moved this far within a step."""
    value_lr_factor: Positive = 10.0
    """The value head's learning rate is this times `train.lr`."""
    routing_replay: bool = False
    """In a mixture of experts, train each token through the experts that sampled it."""
    router_loss_coef: Amount = 0.0
    """Weight of a mixture's auxiliary loss, which spreads each response's tokens evenly over the experts."""

    @model_validator(mode="before")
    @classmethod
    def _preset_under_what_is_given(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        implied = {"overlong_penalty": 1.0} if given.get("overlong_buffer") else {}
        return PRESETS.get(str(given.get("name")), {}) | implied | given

    @property
    def has_weights(self) -> bool:
        """Whether the correction multiplies the policy loss by an importance weight."""
        return self.correction in ("token", "sequence", "token_score_centering")

    @property
    def centers_scores(self) -> bool:
        return self.correction in ("score_centering", "token_score_centering")

    @property
    def pair_beta(self) -> float:
        return self.beta or (2.0 if self.loss == "simpo" else 0.1)


class DistillSettings(Section):
    teacher: Location | Annotated[dict[str, Location], Field(min_length=1)] | None = None
    """Whatever `model.path` takes, or a mapping from each `data_source` to one."""
    workers: Count = 1
    """Processes for each teacher."""
    loss: Literal["reverse_kl", "forward_kl", "jsd", "k1", "k2", "k3", "abs"] = "reverse_kl"
    """The first three are over the teacher's likeliest tokens. The rest estimate the reverse KL from sampled ones."""
    top_k: Count = 32
    """How many likeliest tokens. All the others count together as one more."""
    jsd_beta: Annotated[Positive, Field(lt=1)] = 0.5
    """The teacher's share of the mixture in `jsd`."""
    max_loss: Positive | None = None
    """A token's distillation loss is held within plus and minus this."""
    coef: Positive = 1.0
    """Weight of the distillation loss."""
    task_coef: Amount = 1.0
    """Weight of the policy loss beside it. With 0, rewards are only reported."""
    response_key: str | None = None
    """The column of responses to distil on, in place of the student's own."""

    @property
    def teachers(self) -> list[str]:
        """Each once, in order."""
        if isinstance(self.teacher, dict):
            return list(dict.fromkeys(self.teacher.values()))
        return [self.teacher] if self.teacher else []

    def teacher_for(self, data_source: str) -> int:
        """Its place in `teachers`."""
        return self.teachers.index(self.teacher[data_source]) if isinstance(self.teacher, dict) else 0

    @property
    def uses_top_k(self) -> bool:
        return self.loss in ("reverse_kl", "forward_kl", "jsd")
