"""Advantages, losses, KL terms and routing replay."""

from tailrace.config.settings import UNCLIPPED_LOSSES
from tailrace.verl.correction import BYPASS, CAP, LOSS_TYPE, WEIGHTS, highest_weight, map_correction, uses_reinforce
from tailrace.verl.keys import ACTOR, MODEL, OPTIM, POLICY_LOSS, ROLLOUT
from tailrace.verl.launch import Launch

ADVANTAGES = {
    "grpo": "grpo",
    "grpo_vectorized": "grpo",
    "rloo": "rloo",
    "rloo_vectorized": "rloo",
    "reinforce_plus_plus": "reinforce_plus_plus",
    "reinforce_plus_plus_baseline": "reinforce_plus_plus_baseline",
    "gae": "gae",
    "gpg": "gpg",
    "remax": "remax",
}
LOSSES = {
    "vanilla": "ppo",
    "gspo": "gspo",
    "cispo": "cispo",
    "sapo": "sapo",
    "geo_mean": "gmpo",
    "gpg": "reinforce",
    "clip_cov": "clip_cov",
    "kl_cov": "kl_cov",
}
_CHOSEN = "tokens are chosen over the whole update by the sampler's log-probabilities, not in each micro-batch"
_DIFFERENCES = {
    "gmpo": "the mean is over the responses of the whole update, not of each micro-batch",
    "clip_cov": _CHOSEN,
    "kl_cov": _CHOSEN,
}
ESTIMATORS = {"k3": "k3", "low_var_kl": "k3", "k1": "k1", "kl": "k1", "k2": "k2", "mse": "k2", "abs": "abs"}
CRITIC_KNOBS = "enable model.* optim.* ppo_* forward_* loss_* grad_clip shuffle use_dynamic_bsz data_loader_seed"

LOSS_MODE = f"{POLICY_LOSS}.loss_mode"


def map_algorithm(launch: Launch) -> None:
    _advantage(launch)
    map_correction(launch)
    if uses_reinforce(launch):
        _reinforce(launch)
    else:
        _policy_loss(launch)
    _aggregation(launch)
    _kl_loss(launch)
    _kl_reward(launch)
    _filter(launch)
    _routing_replay(launch)
    launch.copy("algorithm.entropy_coef", f"{ACTOR}.entropy_coeff")


def _advantage(launch: Launch) -> None:
    estimator, by_std = "algorithm.adv_estimator", "algorithm.norm_adv_by_std_in_grpo"
    advantage = ADVANTAGES[launch.choice(estimator, ADVANTAGES)]
    if advantage == "grpo":
        launch.put("algorithm.advantage", "grpo" if launch[by_std] else "dr_grpo", estimator, by_std)
    else:
        remark = "values come from a head on the policy's own trunk, not from a separate critic"
        launch.put("algorithm.advantage", advantage, estimator, remark=remark if advantage == "gae" else "")
    if advantage in ("gae", "reinforce_plus_plus"):
        launch.copy("algorithm.gamma", "algorithm.gamma")
    if advantage == "gae":
        _critic(launch)
    else:
        launch.skip(f"{launch[estimator]} uses no critic", "critic.*", "trainer.critic_warmup")
    launch.skip(f"{launch[estimator]} does not use it", by_std, "algorithm.gamma", "algorithm.lam")


def _critic(launch: Launch) -> None:
    launch.copy("algorithm.gae_lambda", "algorithm.lam")
    launch.copy("algorithm.value_clip", "critic.cliprange_value")
    if lr := launch[f"{OPTIM}.lr"]:
        launch.put("algorithm.value_lr_factor", float(f"{launch['critic.optim.lr'] / lr:.12g}"), "critic.optim.lr")
    shared = "the value head shares the policy's trunk, batches and optimiser"
    if launch["critic.model.path"] not in (None, launch[f"{MODEL}.path"]):
        launch.refuse("critic.model.path", f"{shared}, so it cannot start from another model")
    if launch["trainer.critic_warmup"]:
        launch.refuse("trainer.critic_warmup", f"{shared}, so it cannot be trained alone first")
    if launch["critic.enable"] is False:
        launch.refuse("critic.enable", "gae needs values")
    launch.skip(shared, "trainer.critic_warmup", *(f"critic.{name}" for name in CRITIC_KNOBS.split()))


def _policy_loss(launch: Launch) -> None:
    loss = LOSSES[launch.choice(LOSS_MODE, LOSSES)]
    launch.put("algorithm.loss", loss, LOSS_MODE, remark=_DIFFERENCES.get(loss, ""))
    if launch[BYPASS] and loss != "ppo":
        launch.remark(LOSS_MODE, "it applies here, but in bypass mode verl's trainers other than V1 use vanilla")
    if loss in UNCLIPPED_LOSSES:
        launch.skip(f"{launch[LOSS_MODE]} has no clip", f"{ACTOR}.clip_ratio", f"{ACTOR}.clip_ratio_*")
    else:
        _clip(launch, loss)
    if loss == "sapo":
        keys = f"{ACTOR}.tau_pos", f"{ACTOR}.tau_neg"
        launch.put("algorithm.sapo_temperatures", [launch[key] for key in keys], *keys)
    elif loss == "clip_cov":
        launch.copy("algorithm.cov_fraction", f"{POLICY_LOSS}.clip_cov_ratio")
        keys = f"{POLICY_LOSS}.clip_cov_lb", f"{POLICY_LOSS}.clip_cov_ub"
        launch.put("algorithm.cov_bounds", [launch[key] for key in keys], *keys)
    elif loss == "kl_cov":
        launch.copy("algorithm.cov_fraction", f"{POLICY_LOSS}.kl_cov_ratio")
        launch.copy("algorithm.cov_kl_coef", f"{POLICY_LOSS}.ppo_kl_coef")


def _clip(launch: Launch, loss: str) -> None:
    for side in ("low", "high"):
        own = f"{ACTOR}.clip_ratio_{side}"
        keys = (own,) if launch[own] is not None else (f"{ACTOR}.clip_ratio", own)
        width = launch[keys[0]]
        if side == "low" and loss != "gmpo":  # a ratio is positive, but GMPO clips its logarithm
            width = min(width, 1.0)
        launch.put(f"algorithm.clip_{side}", width, *keys)
    launch.skip("verl reads it only where clip_ratio_low or clip_ratio_high is null", f"{ACTOR}.clip_ratio")
    if loss == "ppo":
        launch.copy("algorithm.clip_dual", f"{ACTOR}.clip_ratio_c")
    launch.skip("only the vanilla loss has a dual clip", f"{ACTOR}.clip_ratio_c")


def _reinforce(launch: Launch) -> None:
    """-w A log p with w = min(ratio, cap) is CISPO with no lower bound."""
    if launch[WEIGHTS] not in (None, "token"):
        launch.refuse(WEIGHTS, "with loss_type=reinforce, only token weights have an equivalent")
    launch.put("algorithm.loss", "cispo" if launch[WEIGHTS] else "reinforce", LOSS_TYPE)
    launch.remark(LOSS_TYPE, "it applies here, but verl's V1 trainer ignores it and uses loss_mode")
    if launch[WEIGHTS]:
        launch.put("algorithm.clip_low", 1.0, WEIGHTS)
        launch.put("algorithm.clip_high", round(highest_weight(launch) - 1, 12), CAP, WEIGHTS)
    launch.skip("loss_type=reinforce takes its place", LOSS_MODE, f"{ACTOR}.clip_ratio", f"{ACTOR}.clip_ratio_*")


def _aggregation(launch: Launch) -> None:
    mode, scale = f"{ACTOR}.loss_agg_mode", f"{ACTOR}.loss_scale_factor"
    if launch.settings["algorithm.loss"] in ("sapo", "gmpo") and launch[mode] != "seq-mean-token-mean":
        remark = "this loss is always averaged that way, and here any KL or entropy term is too"
        launch.put("algorithm.aggregation", "seq-mean-token-mean", mode, LOSS_MODE, remark=remark)
    else:
        launch.copy("algorithm.aggregation", mode)
    reason = "seq-mean-token-sum-norm divides by the responses' token limit, and no other mode has a factor"
    is_scaled = launch.settings["algorithm.aggregation"] == "seq-mean-token-sum-norm"
    if is_scaled and launch[scale] not in (None, launch["data.max_response_length"]):
        launch.refuse(scale, reason)
    launch.skip(reason, scale)


def _kl_loss(launch: Launch) -> None:
    switch, coef, kind = f"{ACTOR}.use_kl_loss", f"{ACTOR}.kl_loss_coef", f"{ACTOR}.kl_loss_type"
    if not launch[switch]:
        launch.put("algorithm.kl_coef", 0.0, switch)
        launch.skip("use_kl_loss is off", coef, kind)
        return
    launch.put("algorithm.kl_coef", launch[coef], coef, switch)
    if launch[kind].endswith("+") and launch[kind][:-1] in ESTIMATORS:
        launch.put("algorithm.kl_estimator", "k2", kind, remark="the gradient is the same; the logged value is k2's")
    else:
        launch.put("algorithm.kl_estimator", ESTIMATORS[launch.choice(kind, ESTIMATORS)], kind)


def _kl_reward(launch: Launch) -> None:
    switch, coef = "algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef"
    kind, control = "algorithm.kl_penalty", "algorithm.kl_ctrl.type"
    if not launch[switch]:
        launch.put("algorithm.kl_reward_coef", 0.0, switch)
        launch.skip("use_kl_in_reward is off", coef, kind, control)
        return
    launch.put("algorithm.kl_reward_coef", launch[coef], coef, switch, kind, control)
    if launch[coef]:
        launch.choice(kind, ("kl", "k1"))
        launch.choice(control, ("fixed",))


def _filter(launch: Launch) -> None:
    switch, metric = "algorithm.filter_groups.enable", "algorithm.filter_groups.metric"
    launch.copy("algorithm.filter_groups", switch)
    if not launch[switch]:
        launch.skip("groups are not filtered", metric)
        return
    reason = "groups are compared by the scorer's acc, or else by its score before any penalty"
    penalised = {
        "reward": launch.settings.get("algorithm.overlong_penalty"),
        "seq_reward": launch.settings.get("algorithm.overlong_penalty"),
        "seq_final_reward": any(launch.settings.get(f"algorithm.{n}") for n in ("overlong_penalty", "kl_reward_coef")),
    }
    if launch[metric] not in ("acc", "score", *penalised) or penalised.get(launch[metric]):
        launch.refuse(metric, f"{reason}; give acc")
    launch.skip(reason, metric)


def _routing_replay(launch: Launch) -> None:
    record = f"{ROLLOUT}.enable_rollout_routing_replay"
    modes = launch.matching(f"{ACTOR}.router_replay.mode", f"{ACTOR}.*.router_replay.mode")
    replaying = [key for key in modes if launch[key] == "R3"]
    for key in modes:
        if launch[key] not in ("R3", "disabled", None):
            launch.refuse(key, "only the experts that sampled a token are replayed: give R3, or disabled")
    if replaying:
        launch.put("algorithm.routing_replay", True, *replaying, record)
    launch.skip("it replays nothing unless the actor's router_replay.mode is R3", *modes, record)
