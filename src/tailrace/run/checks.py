"""Everything that can be refused before a worker starts."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any

from tailrace.agents import Agents
from tailrace.config.settings import Settings
from tailrace.data import PromptSet
from tailrace.data.locations import check_apart
from tailrace.data.stream import check_weights
from tailrace.errors import InputError
from tailrace.group import Prompt
from tailrace.model.adapter import Fit
from tailrace.model.classifier import fetch_classifier
from tailrace.model.files import load_tokenizer, on_hub, stop_tokens
from tailrace.observe.loggers import check_loggers
from tailrace.rewards.code_settings import sandbox_of
from tailrace.rewards.judge.scorer import check_judge
from tailrace.rollout.chat import Chat
from tailrace.run.chaining import Start
from tailrace.run.memory import measure_models
from tailrace.run.model_checks import check_images, check_policy, fetch_checked, why_agent_has_no_images
from tailrace.run.model_stamp import ModelStamp
from tailrace.run.plan import Plan
from tailrace.run.prompts import choose_validation_prompts, open_prompts, open_template
from tailrace.run.reward_checks import check_functions, check_sandbox
from tailrace.rundir.identity import identify_model
from tailrace.system.child import setting_up
from tailrace.system.extras import require
from tailrace.tools import ToolPool
from tailrace.usercode.reading import Code, read_code

log = logging.getLogger(__name__)


def check_input(settings: Settings, start: Start | None = None, *, training: bool) -> tuple[Plan, PromptSet]:
    """Returns the prompts to train on, or else to validate on."""
    if training and "runtime_resources/working_dir_files" in str(Path(settings.run_dir).expanduser().absolute()):
        raise InputError(
            f"run_dir={settings.run_dir} is inside Ray's own copy of the job's working_dir, which no other node sees "
            "and Ray deletes: give an absolute path on shared storage"
        )
    if training:
        check_loggers(settings.log)
        _warn_of_an_idle_loss(settings)
    if settings.agent.given:
        require("agents", "uvicorn", settings.agent.name)
    if settings.reward.judge.base_url:
        check_judge(settings.reward.judge)
    start = start or Start.as_given(settings)
    folder, fit = fetch_checked(settings, start.model, start.revision)
    tokenizer = load_tokenizer(folder)
    stops = stop_tokens(folder, tokenizer, settings.data.template_options)
    check_policy(settings, folder, fit, training=training)
    fetched = {name: _fetch_teacher(path, settings, tokenizer, stops) for name, path in start.teachers.items()}
    teachers = tuple(place for place, _ in fetched.values())
    code, fingerprints = read_code(_code_settings(settings))
    if scripts := fingerprints.get("agent.command"):
        fingerprints["agent.command"] = hashlib.sha256(repr([scripts, settings.agent.words]).encode()).hexdigest()
    with setting_up(code.install):
        if settings.agent.given:
            Agents(settings).close()
        schemas = _load_tools(settings, tokenizer, stops)
    sets = [open_prompts(settings, folder, tokenizer, schemas, training=True)] if training else []
    val_prompts: tuple[Prompt, ...] = ()
    if training:
        check_apart(settings.data.train, settings.data.val)
        check_weights(sets[0], settings.data.train, settings.data.weights)
    if settings.data.val:
        sets.append(open_prompts(settings, folder, tokenizer, schemas, training=False))
        val_prompts = tuple(choose_validation_prompts(settings, sets[-1]))
        fingerprints["data.val"] = sets[-1].fingerprint
    why_no_images = "the data has no images"
    if has_images := any(prompts.has_images for prompts in sets):
        check_images(settings, [(folder, fit), *fetched.values()], training=training)
        why_no_images = ""
    elif settings.agent.given:
        why_no_images = why_agent_has_no_images(settings, [(folder, fit), *fetched.values()], training=training)
    elif training and settings.model.train_vision:
        raise InputError("model.train_vision has no effect, since the data has no images")
    sources = {source for prompts in sets for source in prompts.sources}
    if isinstance(routes := settings.distill.teacher, dict) and (untaught := sorted(sources - routes.keys())):
        raise InputError(f"the data has the data_source {untaught[0]!r}, but distill.teacher has only {list(routes)}")
    scored_sources = sets[-1].sources if settings.supervised else sources
    with setting_up(code.install):
        group_rewards = check_functions(settings, scored_sources)
    scores_code = check_sandbox(settings, scored_sources)
    if has_images and settings.reward.has_judge_or_model:
        log.warning("reward.judge and reward.model get the text of a prompt, and not its images")
    stamps = [ModelStamp.of("model.path", folder), *(ModelStamp.of("distill.teacher", place) for place in teachers)]
    if teachers:
        of_teachers = " ".join(stamp.fingerprint for stamp in stamps[1:])
        fingerprints["distill.teacher"] = hashlib.sha256(of_teachers.encode()).hexdigest()
    models = list(zip([start.model, *start.teachers.values()], stamps, strict=True))
    reward_model = None
    if settings.reward.model:
        reward_model = fetch_classifier(settings.reward.model, trust_remote_code=settings.model.trust_remote_code)
        models.append((settings.reward.model, stamp := ModelStamp.of("reward.model", reward_model)))
        fingerprints["reward.model"] = stamp.fingerprint
    plan = Plan(
        settings,
        folder,
        teachers,
        schemas,
        fits={settings.model.path: fit} | {path: own for path, (_, own) in fetched.items()},
        model_name=start.model,
        model_revision=start.revision,
        adapter=start.adapter,
        reward_model=reward_model,
        group_rewards=group_rewards,
        scores_code=scores_code,
        has_images=not why_no_images,
        why_no_images=why_no_images,
        hub_models={name: [file.name for file in stamp.folder.iterdir()] for name, stamp in models if on_hub(name)},
        model_stamps=tuple(stamp for name, stamp in models if not on_hub(name)),
        code=code,
        val_prompts=val_prompts,
        val_count=len(val_prompts),
        models=measure_models(settings, [(folder, fit), *fetched.values()], reward_model, images=has_images),
        fingerprints=fingerprints,
    )
    return plan, sets[0]


def _warn_of_an_idle_loss(settings: Settings) -> None:
    """These losses are chosen for what they do when the importance ratio leaves 1."""
    algorithm, updates = settings.algorithm, settings.train.mini_batches * settings.train.passes
    acts_on_the_ratio = algorithm.loss in ("gspo", "cispo", "sapo", "gmpo", "kl_cov")
    if acts_on_the_ratio and settings.policy_coef and updates == 1 and algorithm.correction != "ratio":
        log.warning(
            "algorithm.loss=%s will clip and restrain nothing, since with one update a step the importance ratio is "
            "always 1: raise train.mini_batches or train.passes",
            algorithm.loss,
        )


def _code_settings(settings: Settings) -> dict[str, list[Code]]:
    """Returns the values of every setting that can name the user's code."""
    values: dict[str, list[Code | None]] = {
        "reward.function": settings.reward.functions,
        "tools.functions": [*settings.tools.functions],
        "tools.environment": [settings.tools.environment],
        "agent.function": [settings.agent.function],
        "agent.command": [word for word in settings.agent.words if word.endswith(".py") and os.path.isfile(word)],  # noqa: PTH113
        "algorithm.loss": [settings.algorithm.loss],
        "algorithm.advantage": [settings.algorithm.advantage],
    }
    return {key: [value for value in given if value is not None] for key, given in values.items()}


def _fetch_teacher(path: str, settings: Settings, student: Any, stops: frozenset[int]) -> tuple[Path, Fit]:
    try:
        folder, fit = fetch_checked(settings, path)
        tokenizer = load_tokenizer(folder)
        own_stops = stop_tokens(folder, tokenizer, settings.data.template_options)
    except InputError as error:
        raise InputError(str(error).replace("model.path", "distill.teacher", 1)) from None
    sides = f"distill.teacher={path} and model.path={settings.model.path}"
    theirs, ours = tokenizer.get_vocab(), student.get_vocab()
    if differing := theirs.items() ^ ours.items():
        token, _ = min(differing, key=lambda entry: entry[::-1])
        raise InputError(
            f"{sides} have different vocabularies, and a teacher reads the student's own token ids: "
            f"{token!r} is {theirs.get(token, 'absent')} in the first and {ours.get(token, 'absent')} in the second"
        )
    if own_stops != stops:
        log.warning(
            "%s end a response with different tokens, %s and %s, so the student may unlearn how to stop",
            *(sides, sorted(own_stops), sorted(stops)),
        )
    return folder, fit


def _load_tools(settings: Settings, tokenizer: Any, stops: frozenset[int]) -> tuple[dict[str, Any], ...]:
    """Returns their schemas, which are part of every prompt."""
    if not settings.multi_turn:
        return ()
    with ToolPool(settings.tools, sandbox_of(settings)) as pool:
        chat = Chat(tokenizer, open_template(settings, tokenizer), stops)
    try:
        if pool.schemas:
            chat.check_tools()
        if pool.offer.has_step:
            chat.reply([], [{"role": "user", "content": "?"}])
    except ValueError as error:
        raise InputError(f"tools need a second turn, but with model.path={settings.model.path} {error}") from None
    alone = settings.tools.environment and settings.reward.function is None and not settings.reward.has_judge_or_model
    if alone and not pool.offer.gives_rewards:
        raise InputError("nothing gives a reward: give tools.environment a get_reward, or set reward.function")
    return tuple(chat.template.harmless_throughout(pool.schemas))  # a server's descriptions are text from outside


def identify(settings: Settings, model: Path, prompts: PromptSet) -> dict[str, str]:
    """By setting, what may not change when a run resumes."""
    return {
        "model.path": identify_model(model),
        "data.train": f"{len(prompts)} rows: {prompts.fingerprint}",
        "data.weights (the rows of each entry)": str(prompts.entry_rows) if settings.data.weights else "",
        "data.shuffle or seed": str(settings.seed if settings.data.shuffle else None),
        "lora": f"{lora.rank} {lora.alpha} {sorted(set(lora.targets))}" if (lora := settings.lora).rank else "",
        "model.train_vision": str(settings.model.train_vision),
        "algorithm.advantage (with or without a value head)": str(settings.has_value_head),
    }
