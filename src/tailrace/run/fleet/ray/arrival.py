"""The first thing that a worker does on a node: find there what the plan names on the supervisor's machine."""

import dataclasses
import pickle
from pathlib import Path

from tailrace.errors import InputError
from tailrace.run.fleet.ray.shipping import unpack
from tailrace.run.plan import Plan
from tailrace.run.stages import roles
from tailrace.system.child import set_up
from tailrace.usercode import naming
from tailrace.usercode.snapshot import Snapshot


def arrive(role: str, node: str, code: Snapshot, pickled_plan: bytes) -> Plan:
    """The plan comes from the driver, through Ray. It can be read only once the user's modules are at hand."""
    set_up(unpack(code).install)
    plan: Plan = pickle.loads(pickled_plan)
    return _with_files(plan, node) if roles(plan.settings)[role].models else plan


def _with_files(plan: Plan, node: str) -> Plan:
    """Whatever its role, since the node may get any other later on."""
    from tailrace.model.classifier import fetch_classifier
    from tailrace.model.files import fetch_model

    def unshared(key: str, path: object) -> InputError:
        return InputError(f"{key} must be on storage that all nodes share, but node {node} does not see {path}")

    def model(key: str, name: str, folder: Path) -> Path:
        if all((folder / file).exists() for file in plan.hub_models.get(name, ["config.json"])):
            return folder
        if name not in plan.hub_models:
            raise unshared(key, folder)
        with naming(f"on node {node}"):
            fetch = fetch_classifier if key == "reward.model" else fetch_model
            return fetch(name, revision=folder.name, trust_remote_code=plan.settings.model.trust_remote_code)

    settings = plan.settings
    if plan.mark and not plan.mark.exists():
        raise unshared("run_dir", f"what this run has written in {plan.mark.parent}")
    teachers = zip(settings.distill.teachers, plan.teachers, strict=True)
    return dataclasses.replace(
        plan,
        model_folder=model("model.path", plan.model_name or settings.model.path, plan.model_folder),
        teachers=tuple(model("distill.teacher", *teacher) for teacher in teachers),
        reward_model=plan.reward_model and model("reward.model", settings.reward.model or "", plan.reward_model),
    )
