"""The model, the prompts and their images, the rewards and the sampling."""

from tailrace.verl.keys import ACTOR, FUNCTION, MODEL, OVERLONG, ROLLOUT, VAL
from tailrace.verl.launch import Launch

IMAGES = "data.image_key"
_REWARD_MODEL = "reward.reward_model"


def map_model(launch: Launch) -> None:
    folder, names = "trainer.default_local_dir", ("trainer.project_name", "trainer.experiment_name")
    if launch[folder]:
        launch.copy("run_dir", folder)
        launch.skip("run_dir names the run", *names)
    else:
        launch.put("run_dir", "/".join(["checkpoints", *(launch[name] for name in names)]), *names, folder)
    launch.copy("model.path", f"{MODEL}.path")
    launch.copy("model.trust_remote_code", f"{MODEL}.trust_remote_code")

    rank, alpha, targets = f"{MODEL}.lora_rank", f"{MODEL}.lora_alpha", f"{MODEL}.target_modules"
    launch.copy("lora.rank", rank)
    if not launch[rank]:
        launch.skip("LoRA is off", alpha, targets, f"{MODEL}.exclude_modules")
        return
    launch.copy("lora.alpha", alpha)
    if launch[targets] == ["all-linear"]:
        launch.put("lora.targets", [], targets)
    elif all(str(name).isidentifier() for name in launch[targets]):
        launch.copy("lora.targets", targets)
    else:
        launch.refuse(targets, "lora.targets takes the names of layers, such as [q_proj,v_proj], and no patterns")


def map_data(launch: Launch) -> None:
    for setting, key in (("data.train", "data.train_files"), ("data.val", "data.val_files")):
        launch.put(setting, launch[key] or [], key)
    launch.put("data.prompt_key", [launch["data.prompt_key"]], "data.prompt_key")
    launch.copy("data.max_prompt_tokens", "data.max_prompt_length")
    most = launch["data.val_max_samples"]
    remark = "they are evenly spaced over the files, so they are not the ones that verl takes" if most > 0 else ""
    launch.put("data.max_val_prompts", most if most > 0 else None, "data.val_max_samples", remark=remark)
    launch.copy("data.shuffle", "data.shuffle")
    launch.put("seed", launch["data.seed"] or 0, "data.seed")
    _spread(launch, "data.template_options", "data.apply_chat_template_kwargs")
    _spread(launch, "data.processor_options", "data.mm_processor_kwargs")
    if launch[template := f"{MODEL}.custom_chat_template"]:
        launch.copy("data.template_options.chat_template", template)
    launch.skip("the tokenizer's own template is used", template)


def has_images(launch: Launch) -> bool:
    """The data is not read, so only a key that is about images can tell."""
    return bool(launch[IMAGES] or launch.matching("data.mm_processor_kwargs.*"))


def map_vision(launch: Launch) -> None:
    frozen = f"{ACTOR}.freeze_vision_tower"
    if not has_images(launch):
        launch.skip(f"the prompts are taken to be text; if they have images, give {IMAGES}=images", IMAGES, frozen)
        return
    if launch[IMAGES] not in ("images", "image", None):
        launch.refuse(IMAGES, "images are read from the column `images` or `image`; rename yours")
    if launch.settings["lora.rank"]:
        launch.put("model.train_vision", False, IMAGES, frozen, remark="the vision tower gets no adapters")
    else:
        launch.put("model.train_vision", not launch[frozen], IMAGES, frozen)


def map_reward(launch: Launch) -> None:
    path, name = f"{FUNCTION}.path", f"{FUNCTION}.name"
    if launch[path]:
        place = launch[path].removeprefix("file://")
        if place.startswith("pkg://"):
            place = place.removeprefix("pkg://").replace("/", ".")
        launch.put("reward.function", f"{place}:{launch[name]}", path, name)
        _spread(launch, "reward.kwargs", f"{FUNCTION}.reward_kwargs")
    else:
        reason = "no function's path is given, so a reward model or else a built-in scorer gives the rewards"
        launch.skip(reason, path, name, f"{FUNCTION}.reward_kwargs*")
    _reward_model(launch)
    manager = "reward.reward_manager.name"
    launch.choice(manager, ("naive", "dapo", "prime", "remote"))
    launch.skip("each response is scored by one call of the function, in a pool of processes", manager)
    _overlong_penalty(launch, manager)


def _reward_model(launch: Launch) -> None:
    switch, path = f"{_REWARD_MODEL}.enable", f"{_REWARD_MODEL}.model_path"
    launch.skip("there is no reward model", switch, path)
    if not launch[switch]:
        return
    if launch[f"{FUNCTION}.path"]:
        launch.refuse(
            switch,
            "verl serves it for your function to call at reward_router_address. Leave it out, and set reward.judge "
            "or reward.model, or serve it yourself and give that address in reward_kwargs",
        )
    elif not launch[path]:
        launch.refuse(path, "the reward model needs one")
    else:
        launch.put("reward.model", launch[path], path, switch)


def _overlong_penalty(launch: Launch, manager: str) -> None:
    enable, length, factor = (f"{OVERLONG}.{name}" for name in ("enable", "len", "penalty_factor"))
    end = "reward.reward_kwargs.max_resp_len"
    if launch[manager] != "dapo" or not launch[enable] or "reward.model" in launch.settings:
        reason = (
            "verl applies the overlong penalty only if it is enabled, by the dapo manager, and to a function's score"
        )
        launch.skip(reason, enable, length, factor, end)
        return
    # verl's slope may end before or after the token limit. The same line, cut at the limit, gives the same rewards.
    limit, width = launch["data.max_response_length"], launch.count(length)
    buffer = limit - ((launch[end] or limit) - width)
    if buffer <= 0:
        launch.skip("the penalty would begin beyond data.max_response_length", enable, length, factor, end)
        return
    penalty = launch[factor] * (buffer / width)
    launch.put("algorithm.overlong_penalty", penalty, enable, factor, manager, remark="validation is not penalised")
    launch.put("algorithm.overlong_buffer", buffer, length, end)


def map_sampling(launch: Launch) -> None:
    launch.copy("rollout.group_size", f"{ROLLOUT}.n")
    launch.copy("rollout.max_response_tokens", "data.max_response_length")
    _distribution(launch, "rollout", ROLLOUT)
    replayed = "the loss is normalised over the tokens that it keeps; for verl's, add algorithm.mask_replay=false"
    if launch[f"{ROLLOUT}.top_k"] > 0:
        launch.remark(f"{ROLLOUT}.top_k", replayed)
    if launch[f"{ROLLOUT}.top_p"] < 1:
        launch.remark(f"{ROLLOUT}.top_p", replayed)
    for side in ("prompt", "response"):
        own, usual = f"{ROLLOUT}.{side}_length", f"data.max_{side}_length"
        if launch[own] not in (None, launch[usual]):
            launch.refuse(own, f"there is one limit for sampling and training, and {usual} differs")
        launch.skip(f"{usual} sets the limit", own)
    total = f"{ROLLOUT}.max_model_len"
    if launch[total] and launch[total] < launch["data.max_prompt_length"] + launch["data.max_response_length"]:
        launch.refuse(total, "it cuts responses short of data.max_response_length; lower that or the prompts' limit")
    launch.skip("the limits on prompts and responses decide it", total)

    if launch[f"{VAL}.do_sample"] and launch[f"{VAL}.temperature"]:
        launch.copy("eval.group_size", f"{VAL}.n")
        _distribution(launch, "eval", VAL, f"{VAL}.do_sample")
    else:
        remark = "verl 0.9 samples even without do_sample; to do so here, give do_sample=True"
        keys = f"{VAL}.temperature", f"{VAL}.do_sample"
        launch.put("eval.temperature", 0.0, *keys, remark=remark if launch[keys[0]] else "")
        launch.skip("validation is greedy, so a prompt has one response", f"{VAL}.n", f"{VAL}.top_[kp]")


def _distribution(launch: Launch, section: str, source: str, *switch: str) -> None:
    temperature, top_k = f"{source}.temperature", f"{source}.top_k"
    launch.put(f"{section}.temperature", launch[temperature], temperature, *switch)
    launch.put(f"{section}.top_k", launch[top_k] if launch[top_k] > 0 else None, top_k)
    launch.copy(f"{section}.top_p", f"{source}.top_p")


def _spread(launch: Launch, setting: str, section: str) -> None:
    for key in launch.matching(f"{section}.*"):
        launch.copy(setting + key.removeprefix(section), key)
    if launch[section]:
        launch.refuse(section, "it should be a dictionary, as in {name:value}")
    launch.skip("it is empty", section)
