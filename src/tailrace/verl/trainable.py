"""Whether the launch's model can be trained, from its config.json alone. No weights are read, and no code is run."""

import json
from contextlib import suppress
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from tailrace.config.settings import Settings
from tailrace.errors import InputError
from tailrace.verl.inputs import IMAGES, has_images
from tailrace.verl.keys import MODEL
from tailrace.verl.launch import Launch

_PATH, _CONFIG = f"{MODEL}.path", "config.json"
_HUB_PATIENCE_S = 5.0


def judge_model(launch: Launch, settings: Settings) -> None:
    """Refuse the model if `tailrace train` would. Otherwise say how it will run, or why that is not known."""
    if launch.rests_on_a_refusal("model.path"):
        return
    name = settings.model.path
    if (folder := _find_config(name)) is None:
        launch.remark(_PATH, f"not checked: its {_CONFIG} is not here, and the Hugging Face hub did not serve it")
        return
    try:
        launch.remark(_PATH, _check(launch, settings, folder))
    except InputError as error:
        launch.refuse(_PATH, str(error).removeprefix("model.path: ").replace(str(folder), name))


def _find_config(name: str) -> Path | None:
    """Return a folder that has the model's config.json. A launch is often converted far from its model."""
    with suppress(Exception):  # the hub's client fails in many ways, none of which says anything about the model
        if (folder := Path(name).expanduser()).exists():
            return folder.resolve() if (folder / _CONFIG).is_file() else None
        if not isinstance(file := try_to_load_from_cache(name, _CONFIG), str):
            get_hf_file_metadata(hf_hub_url(name, _CONFIG), timeout=_HUB_PATIENCE_S)  # a download would keep trying
            file = hf_hub_download(name, _CONFIG)
        return Path(file).parent.resolve()
    return None


def _check(launch: Launch, settings: Settings, folder: Path) -> str:
    from tailrace.model.anatomy import is_multimodal  # these three are slow to import
    from tailrace.model.definition import needs_remote_code, read_config
    from tailrace.run.model_checks import check_policy, fetch_checked

    with suppress(OSError, ValueError, TypeError):  # a damaged file is refused below
        if settings.model.trust_remote_code and needs_remote_code({**json.loads((folder / _CONFIG).read_bytes())}):
            return "not checked: only its own Python files define it, and they do not run until training"
    _, fit = fetch_checked(settings, str(folder), weights=False)
    multimodal = is_multimodal(read_config(folder))
    if has_images(launch) and not multimodal:
        launch.refuse(IMAGES, "it shows that the prompts have images, but the model is one of text alone")
    if multimodal and not has_images(launch):  # verl needs no key for images, and then trains the vision tower
        launch.remark(_PATH, f"the prompts are taken to be text; if they have images, give {IMAGES}=images")
    rollout = settings.rollout.model_copy(update={"engine": "builtin"})
    train = settings.train.model_copy(update={"shards": 1})
    as_in_the_yaml = settings.model_copy(update={"rollout": rollout, "train": train})
    check_policy(as_in_the_yaml, folder, fit, training=True, installed=False)
    verdict = f"it can be trained, in the {fit.tier.name.lower()} tier"
    try:
        check_policy(settings, folder, fit, training=True, installed=False)
    except InputError as error:
        return f"{verdict}, but not with the words for the launch's own hardware: {error}"
    return verdict
