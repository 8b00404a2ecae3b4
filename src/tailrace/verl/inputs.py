"""The model, the prompts, the rewards and the sampling."""

from tailrace.verl.keys import FUNCTION, MODEL, OVERLONG, ROLLOUT, VAL
from tailrace.verl.launch import Launch


def map_model(launch: Launch) -> None:
    folder, names = "trainer.default_local_dir", ("trainer.project_name", "trainer.experiment_name")
    if launch[folder]:
        launch.copy("run_dir", folder)
        launch.skip("run_dir names the run", *names)
    else:
        launch.put("run_dir", "/".join(["checkpoints", *(launch[name] for name in names)]), *names, folder)
    launch.copy("model.path", f"{MODEL}.path")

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


def map_reward(launch: Launch) -> None:
    path, name = f"{FUNCTION}.path", f"{FUNCTION}.name"
    if launch[path]:
        place = launch[path].removeprefix("file://")
        if place.startswith("pkg://"):
            place = place.removeprefix("pkg://").replace("/", ".")
        launch.put("reward.function", f"{place}:{launch[name]}", path, name)
        _spread(launch, "reward.kwargs", f"{FUNCTION}.reward_kwargs")
    else:
        reason = "no function's path is given, so each row's data_source chooses a built-in scorer"
        launch.skip(reason, path, name, f"{FUNCTION}.reward_kwargs*")
    if launch[model := "reward.reward_model.enable"]:
        launch.refuse(
            model, "it is not converted; set reward.model for a classifier, or reward.judge for a served judge"
        )
    launch.skip("there is no reward model", model)
    manager = "reward.reward_manager.name"
    launch.choice(manager, ("naive", "dapo", "prime", "remote"))
    launch.skip("each answer is scored by one call of the function, in a pool of processes", manager)
    _overlong_penalty(launch, manager)


def _overlong_penalty(launch: Launch, manager: str) -> None:
    enable, length, factor = (f"{OVERLONG}.{name}" for name in ("enable", "len", "penalty_factor"))
    end = "reward.reward_kwargs.max_resp_len"
    if launch[manager] != "dapo" or not launch[enable]:
        reason = "verl applies the overlong penalty only if it is enabled and the reward manager is dapo"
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
    for side in ("prompt", "response"):
        own, usual = f"{ROLLOUT}.{side}_length", f"data.max_{side}_length"
        if launch[own] not in (None, launch[usual]):
            launch.refuse(own, f"there is one limit for sampling and training, and {usual} differs")
        launch.skip(f"{usual} sets the limit", own)
    total = f"{ROLLOUT}.max_model_len"
    if launch[total] and launch[total] < launch["data.max_prompt_length"] + launch["data.max_response_length"]:
        launch.refuse(total, "it cuts answers short of data.max_response_length; lower that or the prompts' limit")
    launch.skip("the limits on prompts and answers decide it", total)
    turns = f"{ROLLOUT}.multi_turn.max_assistant_turns"
    launch.skip("there are no tools yet; give it as tools.max_turns when you add them, as in docs/tools.md", turns)

    if launch[f"{VAL}.do_sample"] and launch[f"{VAL}.temperature"]:
        launch.copy("eval.group_size", f"{VAL}.n")
        _distribution(launch, "eval", VAL, f"{VAL}.do_sample")
    else:
        remark = "verl 0.9 samples even without do_sample; to do so here, give do_sample=True"
        keys = f"{VAL}.temperature", f"{VAL}.do_sample"
        launch.put("eval.temperature", 0.0, *keys, remark=remark if launch[keys[0]] else "")
        launch.skip("validation is greedy, so a prompt has one answer", f"{VAL}.n", f"{VAL}.top_[kp]")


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
