"""The settings: their names, types, defaults and one line of help each."""

from tailrace.config.settings.agent import AgentSettings
from tailrace.config.settings.algorithm import (
    ADVANTAGES,
    GROUP_BASELINES,
    LOSSES,
    PAIR_LOSSES,
    PRESETS,
    SUPERVISED,
    UNCLIPPED_LOSSES,
    AlgorithmSettings,
    DistillSettings,
)
from tailrace.config.settings.fields import Code, Section
from tailrace.config.settings.inputs import DataSettings, LoraSettings, ModelSettings
from tailrace.config.settings.reward import JudgeSettings, RewardSettings, SandboxSettings, is_built_in
from tailrace.config.settings.rollout import EvalSettings, McpServer, RolloutSettings, ToolSettings
from tailrace.config.settings.run import Origins, Settings
from tailrace.config.settings.storage import MooncakeSettings, RayStorageSettings
from tailrace.config.settings.train import LogSettings, TrainSettings

__all__ = [
    "ADVANTAGES",
    "GROUP_BASELINES",
    "LOSSES",
    "PAIR_LOSSES",
    "PRESETS",
    "SUPERVISED",
    "UNCLIPPED_LOSSES",
    "AgentSettings",
    "AlgorithmSettings",
    "Code",
    "DataSettings",
    "DistillSettings",
    "EvalSettings",
    "JudgeSettings",
    "LogSettings",
    "LoraSettings",
    "McpServer",
    "ModelSettings",
    "MooncakeSettings",
    "Origins",
    "RayStorageSettings",
    "RewardSettings",
    "RolloutSettings",
    "SandboxSettings",
    "Section",
    "Settings",
    "ToolSettings",
    "TrainSettings",
    "is_built_in",
]
