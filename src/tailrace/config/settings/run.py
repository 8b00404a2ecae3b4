"""The settings of a run as a whole, which hold every section."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    PrivateAttr,
    model_validator,
)

from tailrace.config.settings.agent import AgentSettings
from tailrace.config.settings.algorithm import SUPERVISED, AlgorithmSettings, DistillSettings
from tailrace.config.settings.fields import (
    Count,
    Location,
    Positive,
    Section,
    Whole,
)
from tailrace.config.settings.inputs import DataSettings, LoraSettings, ModelSettings
from tailrace.config.settings.reward import RewardSettings, SandboxSettings, is_built_in
from tailrace.config.settings.rollout import EvalSettings, RolloutSettings, ToolSettings
from tailrace.config.settings.storage import StorageSettings
from tailrace.config.settings.train import LogSettings, TrainSettings


@dataclasses.dataclass(frozen=True)
class Origins:
    """Where the settings came from. It takes no part in comparing them."""

    layers: dict[str, int] = dataclasses.field(default_factory=dict, compare=False)
    """For each key that was chosen, the place among the sources of the last one that gave it."""
    recorded: set[str] = dataclasses.field(default_factory=set, compare=False)
    """The keys whose values come from a run's config.yaml."""


class Settings(Section):
    run_dir: Location = "runs/default"
    """Where logs, checkpoints and the model go. A run resumes from the checkpoint that it finds there."""
    seed: Annotated[Whole, Field(lt=2**63)] = 0
    """Decides the order of the prompts and the sampling."""
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    """Where the model runs; `auto` takes an accelerator if there is one."""
    devices: Count | None = None
    """Most accelerators to use; workers share when there are few. By default all, or on Ray all that they need."""
    launcher: Literal["local", "ray"] = "local"
    """What starts the workers. `ray` joins the cluster at `RAY_ADDRESS`, or else starts one on this machine."""
    placement_timeout_s: Positive = 300.0
    """How long to wait for Ray to find room for a worker that the run cannot do without."""
    max_staleness: Whole = 1
    """Most versions (steps) by which a trained token may lag; 0 is synchronous."""
    stall_timeout_s: Positive = 1800.0
    """The run fails, saying what it was waiting for, when it makes no progress for this long."""
    silence_s: Annotated[Positive, Field(ge=2)] = 60.0
    """A worker that shows no sign of life, or is stuck in one operation, for this long is replaced."""
    max_restarts: Whole = 3
    """How often one worker may be replaced with no new step between. With 0, any death ends the run."""
    model: ModelSettings = ModelSettings()
    lora: LoraSettings = LoraSettings()
    data: DataSettings = DataSettings()
    reward: RewardSettings = RewardSettings()
    sandbox: SandboxSettings = SandboxSettings()
    rollout: RolloutSettings = RolloutSettings()
    tools: ToolSettings = ToolSettings()
    agent: AgentSettings = AgentSettings()
    eval: EvalSettings = EvalSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    train: TrainSettings = TrainSettings()
    distill: DistillSettings = DistillSettings()
    storage: StorageSettings = StorageSettings()
    log: LogSettings = LogSettings()
    _origins: Origins = PrivateAttr(default_factory=Origins)

    @model_validator(mode="before")
    @classmethod
    def _supervised_defaults_under_what_is_given(cls, given: Any) -> Any:
        algorithm = given.get("algorithm") if isinstance(given, dict) else None
        if not isinstance(algorithm, dict) or str(algorithm.get("name")) not in SUPERVISED:
            return given
        filled = dict(given)
        for section, defaults in SUPERVISED[algorithm["name"]].items():
            if isinstance(own := given.get(section, {}), dict):
                unbounded = section == "train" and not own.keys() & {"steps", "epochs"}
                filled[section] = defaults | ({"epochs": 1} if unbounded else {}) | own
        return filled

    @property
    def supervised(self) -> bool:
        """Whether it trains on transcripts or pairs. Only validation may then generate, and be scored."""
        return self.algorithm.name in SUPERVISED

    @property
    def generates(self) -> bool:
        """Whether the responses that it trains on are the model's own, so that rollout has an engine."""
        return not self.supervised and self.distill.response_key is None

    @property
    def validation_generates(self) -> bool:
        return self.rewarded or not self.supervised

    @property
    def temperature(self) -> float:
        """What every model's logits are divided by in training."""
        return 1.0 if self.supervised else self.rollout.temperature

    @property
    def origins(self) -> Origins:
        return self._origins

    @property
    def rewarded(self) -> bool:
        """Whether responses are scored at all. A supervised run's are only if a reward is named."""
        if self.reward.has_judge_or_model:
            return True
        if self.supervised and self.reward.function is None:
            return bool(self.tools.environment)
        return self.reward.function != "none"

    @property
    def calls_scorer(self) -> bool:
        """If no function is named, an environment's own rewards stand."""
        by_environment = self.reward.function is None and self.tools.environment
        return self.rewarded and bool(self.reward.functions) and not by_environment

    @property
    def scorer_is_built_in(self) -> bool:
        """Whether every row goes to a built-in scorer."""
        function = self.reward.function
        if function is None and self.agent.given:  # it may return its own reward
            return False
        if isinstance(function, dict):
            return self.calls_scorer and all(is_built_in(each) and each != "none" for each in function.values())
        return self.calls_scorer and any(map(is_built_in, self.reward.functions))

    @property
    def policy_coef(self) -> float:
        if self.supervised or not self.rewarded:
            return 0.0
        return self.distill.task_coef if self.distill.teacher else 1.0

    @property
    def has_policy_gradient(self) -> bool:
        """Whether a loss is weighted by an advantage. The `k1` distillation loss is one."""
        return self.generates and bool(self.policy_coef or (self.distill.teacher and self.distill.loss == "k1"))

    @property
    def may_truncate(self) -> bool:
        """Whether top-k or top-p may apply to a training sample. An agent's call can ask for either."""
        by_agent = self.agent.given and not self.agent.ignore_sampling
        return self.rollout.top_k is not None or self.rollout.top_p < 1 or by_agent

    @property
    def replays_masks(self) -> bool:
        return self.algorithm.mask_replay and self.may_truncate and self.has_policy_gradient

    @property
    def centering_top_k(self) -> int:
        """How many likeliest tokens the sampler records. It is 0 without score centering."""
        if not (self.algorithm.centers_scores and self.has_policy_gradient):
            return 0
        return self.algorithm.centering_top_k or min(self.rollout.top_k or 32, 256)

    @property
    def records_distributions(self) -> bool:
        """Whether the sampler records more of each position than its token and that one's log-probability."""
        return self.replays_masks or self.centering_top_k > 0

    @property
    def has_value_head(self) -> bool:
        return self.algorithm.advantage == "gae" and self.policy_coef > 0

    @property
    def has_greedy_baseline(self) -> bool:
        """Whether each training prompt also gets a greedy response, for ReMax."""
        return self.algorithm.advantage == "remax" and self.policy_coef > 0

    @property
    def responses_per_prompt(self) -> int:
        """How many are generated in training."""
        return self.rollout.group_size + int(self.has_greedy_baseline)

    @property
    def has_reference(self) -> bool:
        if self.supervised:
            return self.algorithm.name == "dpo" and self.algorithm.loss != "simpo"
        return bool(self.algorithm.kl_coef or self.algorithm.kl_reward_coef)

    @property
    def reuses_image_features(self) -> bool:
        """Whether the trainers and the reference take those from the rollout, and so need no vision tower."""
        return not self.model.train_vision and self.generates

    @property
    def longest_path(self) -> int:
        """The most tokens that one sequence can have, unless the model's own limit is lower."""
        if self.agent.given:
            return self.agent.max_context_tokens
        return self.data.max_prompt_tokens + self.rollout.max_response_tokens

    @property
    def episodes_differ(self) -> bool:
        """Whether an environment or an agent may make different tasks out of rows that look alike, or out of one."""
        return bool(self.tools.environment or self.agent.given)

    @property
    def multi_turn(self) -> bool:
        return bool(self.tools.functions or self.tools.mcp or self.tools.environment)
