"""The settings: their names, types, defaults and one line of help each."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PrivateAttr,
    WrapValidator,
    field_validator,
    model_validator,
)

from tailrace.config.tables import as_entries, table_or_location


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _listed(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _missing_rule(value: Any) -> Any:
    if value in ("auto", "lowest", "skip"):
        return value
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(float(_not_a_flag(value))):
            return float(value)
    raise ValueError("Input should be auto, lowest, skip or a number")


def _one_or_more(value: Any) -> Any:
    """A list of one function is that function."""
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def is_built_in(function: object) -> bool:
    """Tell the name of a built-in scorer, or None for the one that `data_source` chooses, from the user's code."""
    return function is None or (isinstance(function, str) and function.isidentifier())


def _one_of(names: tuple[str, ...]) -> BeforeValidator:
    def check(value: Any) -> Any:
        if isinstance(value, str) and ":" not in value and value not in names:
            raise ValueError("Input should be a built-in one, or name your own function")
        return value

    return BeforeValidator(check)


Whole = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
Count = Annotated[Whole, Field(gt=0)]
Amount = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, allow_inf_nan=False)]
Weight = Annotated[float, BeforeValidator(_not_a_flag), Field(allow_inf_nan=False)]
Positive = Annotated[Amount, Field(gt=0)]
Share = Annotated[Amount, Field(lt=1)]
Location = Annotated[str, BeforeValidator(_text), Field(min_length=1)]
DataEntry = Annotated[Location, WrapValidator(table_or_location), PlainSerializer(str)]
DataEntries = Annotated[list[DataEntry], BeforeValidator(as_entries)]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]
Fraction = Annotated[Amount, Field(le=1)]
Code = Annotated[str | Callable[..., Any], BeforeValidator(_text)]

GROUP_BASELINES = ("grpo", "dr_grpo", "rloo", "reinforce_plus_plus_baseline")
ADVANTAGES, LOSSES = (*GROUP_BASELINES, "reinforce_plus_plus", "gae"), ("ppo", "gspo", "cispo")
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
    "sft": {},
    "dpo": {"loss": "dpo"},
}
# The defaults in other sections that the algorithms which sample nothing change.
_LONG_ROWS = {"data": {"max_prompt_tokens": 4096}, "rollout": {"max_response_tokens": 2048}}
SUPERVISED: dict[str, dict[str, dict[str, Any]]] = {
    "sft": _LONG_ROWS | {"train": {"lr": 2e-5}},
    "dpo": _LONG_ROWS | {"train": {"lr": 1e-6}},
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True)


class ModelSettings(Section):
    path: Location = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face hub name or a model's folder; or a run directory, a checkpoint or a peft adapter to go on from."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of the arithmetic; `auto` is bfloat16 where the device is fast at it. Updates are always float32."""
    trust_remote_code: bool = False
    """Run the Python files that come with a model or a teacher whose architecture transformers does not have."""
    train_vision: bool = False
    """Train the vision tower too. The trainer then encodes each image again, with gradients."""


class LoraSettings(Section):
    rank: Whole = 0
    """Train adapters of this rank, and leave the model's own weights as they are; 0 trains them all."""
    alpha: Positive = 32.0
    """An adapter's output is scaled by `alpha` / `rank`."""
    targets: Annotated[list[str], BeforeValidator(_listed)] = []
    """The linear layers that get one, such as `[q_proj, v_proj]`. By default, all but the output head."""


class DataSettings(Section):
    train: DataEntries = []
    """Training prompts: a file, folder, glob or hub data set, or from Python rows or a table; or a list of them."""
    weights: Annotated[list[Amount], BeforeValidator(_listed)] = []
    """Each entry of `data.train` gives prompts in proportion to its weight. By default, to its number of rows."""
    val: DataEntries = []
    """Validation prompts, in the same forms."""
    prompt_key: Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)] = ["prompt"]
    """The column that holds the prompt. Of a list, each row uses the first that it has."""
    completion_key: str = "completion"
    """With `algorithm=sft`, the column that holds what the model should write after the prompt."""
    answer_key: str = "answer"
    """The column that holds the right answer, in files that are not in verl's layout."""
    max_prompt_tokens: Count = 1024
    """Prompts that are longer, chat template included, are skipped and counted."""
    max_val_prompts: Count | None = None
    """Validate on this many prompts only, evenly spaced over `data.val`."""
    shuffle: bool = True
    """Take each epoch's prompts in a new random order, not in the order of the files."""
    system_prompt: str | None = None
    """A system message for the prompts that have none."""
    template_options: dict[str, Any] = {}
    """Arguments for the chat template, such as `enable_thinking` or `tools`."""
    processor_options: dict[str, Any] = {}
    """Arguments for a vision model's processor, such as `do_image_splitting` or `max_pixels`."""


class JudgeSettings(Section):
    base_url: str | None = None
    """The address of an OpenAI-compatible endpoint, such as `http://localhost:8000/v1`, whose model is a judge."""
    model: str | None = None
    """The judge's name there."""
    rubric: str | None = None
    """The text that tells the judge what a good response is."""
    api_key_env: str | None = None
    """The environment variable that holds the key. By default none is sent."""
    mode: Literal["score", "rank"] = "score"
    """`score` asks about each response alone. `rank` has a group put in order, in one call."""
    max_score: Positive = 10.0
    """The judge scores from 0 to this. Its score is divided by it."""
    weight: Weight = 1.0
    """The judge's weight in the reward."""
    options: dict[str, Any] = {}
    """Further fields of each request, such as `temperature` or `max_tokens`."""
    patience_s: Positive = 60.0
    """A judge that has given no reply for this long is down, and the run saves and stops. One that says 429 gets 5x."""


class RewardSettings(Section):
    function: Annotated[
        Code | Annotated[list[Code], Field(min_length=1)] | Annotated[dict[str, Code], Field(min_length=1)] | None,
        BeforeValidator(_one_or_more),
    ] = None
    """`file.py:name`, a built-in or `none`; a list to sum; or one for each `data_source`, which by default chooses."""
    weights: Annotated[list[Weight], BeforeValidator(_listed)] = []
    """One for each function of the list. By default each is 1."""
    model: Location | None = None
    """A reward model: a sequence classifier, as a hub name or a folder. Its score is added to the other parts."""
    model_weight: Weight = 1.0
    """The reward model's weight in the reward."""
    judge: JudgeSettings = JudgeSettings()
    kwargs: dict[str, Any] = {}
    """Further keyword arguments for the function. Of several, each gets those that it takes."""
    timeout_s: Positive = 30.0
    """The time limit for one call of a function or of the judge. The process that passes it is killed."""
    missing: Annotated[Literal["auto", "lowest", "skip"] | float, BeforeValidator(_missing_rule)] = "auto"
    """What an unscored response trains on: a number, `lowest` or `skip`. `auto` is `lowest` for hangs and crashes."""
    workers: Count = 4
    """Most scoring processes at once, for each function in each reward worker."""
    replicas: Count = 1
    """Reward workers. On Ray they can be on different machines."""
    max_concurrent: Count | None = None
    """Most calls of the functions and the judge at once, over the whole run. Waiting for a place does not count."""

    @property
    def functions(self) -> list[Code | None]:
        """Those of a mapping are there once each. None is the built-in scorer that a row's `data_source` chooses."""
        given = self.function
        if isinstance(given, dict):
            named = list(given.values())
            return [each for place, each in enumerate(named) if each != "none" and each not in named[:place]]
        if given == "none" or (given is None and self.has_judge_or_model):
            return []
        return [*given] if isinstance(given, list) else [given]

    @property
    def has_judge_or_model(self) -> bool:
        return bool(self.judge.base_url or self.model)

    def functions_for(self, data_source: str) -> list[Code | None]:
        if isinstance(self.function, dict):
            return [each for each in self.functions if each == self.function.get(data_source)]
        return self.functions


class SandboxSettings(Section):
    isolation: Literal["bubblewrap", "none"] = "bubblewrap"
    """What confines the code that the model writes. With `none`, that code has your files and your network."""
    timeout_s: Positive = 6.0
    """The time limit for a program on one input, or on all its assertions."""
    memory_mb: Annotated[Count, Field(ge=64, le=1 << 30)] = 1024
    """The memory that a program may use, in MiB."""
    processes: Annotated[Count, Field(le=1 << 20)] = 16
    """Most processes and threads of a program at once."""
    packages: Annotated[list[str], BeforeValidator(_listed)] = ["numpy", "sortedcontainers"]
    """The installed packages that a program may import, beside the standard library."""


class RolloutSettings(Section):
    workers: Count = 1
    """Rollout processes, each with its own engine."""
    engine: Literal["builtin", "vllm"] = "builtin"
    """The engine that generates responses, for validation too."""
    tensor_parallel: Count = 1
    """Devices, all on one machine, over which vLLM splits each engine's model."""
    vllm: dict[str, Any] = {}
    """Further arguments for vLLM's engine, such as `enforce_eager`."""
    group_size: Count = 8
    """Responses sampled for each prompt."""
    max_response_tokens: Count = 256
    """A response is cut off at this length. What tools return counts towards it."""
    stop: Annotated[list[StopString], BeforeValidator(_listed)] = []
    """Strings that end a response, or one turn of it, in validation too. The reward's text ends with the string."""
    temperature: Positive = 1.0
    """Sampling temperature. The trainer, the reference and the teachers apply it to their logits too."""
    top_k: Count | None = None
    """Sample among this many likeliest tokens only."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Sample among the fewest likeliest tokens that hold this much probability."""
    max_running: Count = 128
    """Most responses that one engine decodes at once."""
    kv_tokens: Count | None = None
    """Tokens in each engine's KV pool. By default, what the responses can use, within the memory that is free."""
    prefill_tokens: Count = 1024
    """Most prompt tokens computed in one engine step."""


class ToolSettings(Section):
    functions: Annotated[list[Code], BeforeValidator(_listed)] = []
    """Typed functions that the model may call, each as `file.py:name`."""
    environment: Code | None = None
    """A class with `reset` and `step`, as `file.py:name`. It replies to each turn that calls no tool."""
    max_turns: Count = 8
    """Most turns that the model takes in one response."""
    timeout_s: Positive = 30.0
    """The time limit for one call of a tool, of `reset` or of `step`."""
    max_concurrent: Count = 64
    """Most such calls at once in each rollout worker. The time that one waits for its place does not count."""
    max_output_tokens: Count = 512
    """A longer result loses its middle."""


class EvalSettings(Section):
    group_size: Count = 1
    """Responses for each validation prompt: the k of mean@k and pass@k."""
    temperature: Amount = 0.0
    """0 is greedy."""
    top_k: Count | None = None
    """As `rollout.top_k`."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """As `rollout.top_p`."""


class AlgorithmSettings(Section):
    name: Literal["grpo", "dapo", "dr_grpo", "rloo", "reinforce_plus_plus", "gspo", "cispo", "ppo", "sft", "dpo"] = (
        "grpo"
    )
    """A preset, which changes the defaults below. `sft` and `dpo` train on the data's own responses."""
    advantage: Annotated[Code, _one_of(ADVANTAGES)] = "grpo"
    """`grpo`, `dr_grpo`, `rloo`, `reinforce_plus_plus`, `reinforce_plus_plus_baseline`, `gae` or `file.py:name`."""
    loss: Annotated[Code, _one_of((*LOSSES, *PAIR_LOSSES))] = "ppo"
    """`ppo`, `gspo`, `cispo` or `file.py:name`. With `algorithm=dpo`, it is `dpo`, `ipo` or `simpo`."""
    beta: Positive | None = None
    """The scale of a pair's margin under `algorithm=dpo`. By default 0.1, or 2 for `simpo`."""
    simpo_gamma: Amount = 0.5
    """The margin that `simpo` aims for."""
    aggregation: Literal[
        "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
    ] = "token-mean"
    """How the tokens' losses become one number."""
    clip_low: Fraction = 0.2
    """The importance ratio is clipped at 1 - `clip_low` from below."""
    clip_high: Amount = 0.2
    """The importance ratio is clipped at 1 + `clip_high` from above."""
    clip_dual: Annotated[Amount, Field(gt=1)] = 3.0
    """In the `ppo` loss, a penalised token whose importance ratio is above this is left alone."""
    correction: Literal["token", "sequence", "ratio", "none"] = "token"
    """How the sampler's lag is allowed for: by a weight (decoupled PPO), in the clipped ratio, or not at all."""
    correction_cap: Positive = 2.0
    """The highest weight under `token` and `sequence` correction."""
    filter_groups: bool = False
    """Replace groups whose responses are all equally right, so that every group in a step has a signal."""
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
    def pair_beta(self) -> float:
        return self.beta or (2.0 if self.loss == "simpo" else 0.1)


class TrainSettings(Section):
    workers: Count = 1
    """Trainer processes. They share each step's tokens."""
    shards: Count = 1
    """This many trainers hold one copy of the model and its optimiser between them (FSDP2). It divides `workers`."""
    steps: Count | None = 100
    """Stop after this many steps. Setting `epochs` alone lifts the default."""
    epochs: Count | None = None
    """Stop after going through the prompts this many times."""
    groups_per_step: Count = 8
    """Prompts, each with its group of responses, in one step."""
    mini_batches: Count = 1
    """A step's groups are divided into this many parts, with an optimiser update for each."""
    passes: Count = 1
    """How often a step goes through its mini-batches."""
    lr: Amount = 1e-6
    """AdamW's peak learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    min_lr_ratio: Fraction = 0.0
    """The share of its peak that it falls towards."""
    warmup_steps: Whole = 0
    """Steps over which the learning rate rises to its peak."""
    betas: tuple[Share, Share] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: Amount = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive = 1.0
    """Gradients are scaled down to this norm."""
    micro_batch_tokens: Count = 1536
    """Tokens in one forward and backward pass. It changes memory and speed, never the update."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    publish_every: Count = 1
    """Steps between weight publications; at most `max_staleness` + 1."""
    slow_groups: Literal["wait", "drop"] = "wait"
    """What happens to a group that would miss the staleness bound. Dropping biases against long responses."""
    checkpoint_every: Whole = 50
    """Steps between checkpoints; 0 saves only when the run ends, stops or fails."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints stay on disk."""
    keep_best: bool = False
    """Keep the weights with the best validation, for `tailrace export --best`."""
    eval_every: Whole = 50
    """Steps between validations; 0 validates only at the start and the end."""
    log_groups: Whole = 16
    """Groups of each step that are written to samples/."""

    @model_validator(mode="before")
    @classmethod
    def _epochs_alone_lift_the_step_limit(cls, given: Any) -> Any:
        return {"steps": None, **given} if isinstance(given, dict) and given.get("epochs") is not None else given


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


class LogSettings(Section):
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, to tensorboard/ in `run_dir`."""
    wandb: str | None = None
    """Also send them to the Weights & Biases project of this name."""
    prometheus_port: Annotated[Count, Field(lt=2**16)] | None = None
    """Serve the latest metrics and the workers' states to Prometheus on this port."""
    prometheus_host: Location = "127.0.0.1"
    """The address on which that listens. It asks for no password."""

    @field_validator("wandb", mode="before")
    @classmethod
    def _not_a_switch(cls, given: Any) -> Any:
        if str(given).lower() in ("true", "false"):
            raise ValueError("Input should be a project's name, or null")
        return given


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
    eval: EvalSettings = EvalSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    train: TrainSettings = TrainSettings()
    distill: DistillSettings = DistillSettings()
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
        if isinstance(function, dict):
            return self.calls_scorer and all(is_built_in(each) and each != "none" for each in function.values())
        return self.calls_scorer and any(map(is_built_in, self.reward.functions))

    @property
    def policy_coef(self) -> float:
        if self.supervised or not self.rewarded:
            return 0.0
        return self.distill.task_coef if self.distill.teacher else 1.0

    @property
    def has_value_head(self) -> bool:
        return self.algorithm.advantage == "gae" and self.policy_coef > 0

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
    def multi_turn(self) -> bool:
        return bool(self.tools.functions or self.tools.environment)
