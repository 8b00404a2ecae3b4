"""The off-policy correction: importance weights and rejection sampling."""

import math

from tailrace.verl.keys import CORRECTION, ROLLOUT
from tailrace.verl.launch import Launch

BYPASS, LOSS_TYPE = f"{CORRECTION}.bypass_mode", f"{CORRECTION}.loss_type"
WEIGHTS, CAP = f"{CORRECTION}.rollout_is", f"{CORRECTION}.rollout_is_threshold"
_STATISTICS, _THRESHOLDS = f"{CORRECTION}.rollout_rs", f"{CORRECTION}.rollout_rs_threshold"
_LOG_PROBS = f"{ROLLOUT}.calculate_log_probs"


def map_correction(launch: Launch) -> None:
    _weights(launch)
    _rejection(launch)
    corrects = launch.settings["algorithm.correction"] != "none" or "algorithm.rejection" in launch.settings
    if corrects and launch[_LOG_PROBS] is False:
        launch.refuse(_LOG_PROBS, f"without them verl cannot apply {CORRECTION}; remove this, or turn that off")


def uses_reinforce(launch: Launch) -> bool:
    """Whether bypass mode puts REINFORCE in the place of the clipped loss."""
    return bool(launch[BYPASS]) and launch.choice(LOSS_TYPE, ("ppo_clip", "reinforce")) == "reinforce"


def highest_weight(launch: Launch) -> float:
    return _bounds(launch, CAP, launch[CAP])[-1]


def _weights(launch: Launch) -> None:
    if launch[BYPASS]:
        launch.put("algorithm.correction", "ratio", BYPASS, LOSS_TYPE)
        launch.skip("in bypass mode the clipped ratio is against the sampler, and there are no weights", WEIGHTS, CAP)
        return
    launch.skip("it applies in bypass mode only", LOSS_TYPE)
    lagging = launch.settings["max_staleness"] and launch.settings.get("train.publish_every", 1) > 1
    remark = "the old policy is that at the start of each step, not at the last sync" if lagging else ""
    if launch[WEIGHTS] is None:
        launch.put("algorithm.correction", "none", BYPASS, WEIGHTS, remark=remark)
        launch.skip("rollout_is is not set", CAP)
    else:
        level = launch.choice(WEIGHTS, ("token", "sequence"))
        launch.put("algorithm.correction", level, WEIGHTS, BYPASS, remark=remark)
        launch.put("algorithm.correction_cap", highest_weight(launch), CAP)


def _rejection(launch: Launch) -> None:
    rules = _rules(launch)
    keys = [_STATISTICS, _THRESHOLDS] if rules else []
    remark = "a rejected token loses only its policy loss, and still counts in every mean" if rules else ""
    is_weighted = launch[WEIGHTS] is not None and (not launch[BYPASS] or uses_reinforce(launch))
    if is_weighted and len(bounds := _bounds(launch, CAP, launch[CAP])) == 2:
        # A weight outside two bounds becomes 0 (IcePop). The bounds of k1 are on its inverse.
        name = "token_k1" if launch[WEIGHTS] == "token" else "seq_sum_k1"
        if name in rules:
            launch.refuse(CAP, f"its two bounds reject by {name}, which rollout_rs has already; give one number")
        rules[name] = [float(f"{1 / bound:.12g}") for bound in reversed(bounds)]
        keys.append(CAP)
    if rules:
        launch.put("algorithm.rejection", rules, *keys, remark=remark)
        if launch[BYPASS]:
            launch.remark(keys[0], "it applies here, but in bypass mode verl's V1 trainer rejects nothing")
    launch.skip("there is no rejection sampling", _STATISTICS, _THRESHOLDS)


def _rules(launch: Launch) -> dict[str, float | list[float]]:
    """Return each statistic of `rollout_rs` with its bound, or its two."""
    names, texts = list(dict.fromkeys(_items(launch[_STATISTICS]))), _items(launch[_THRESHOLDS])
    if len(texts) == 1:
        texts *= len(names)
    if not names:
        return {}
    if len(texts) != len(names):
        launch.refuse(_THRESHOLDS, "it needs one threshold, or one for each statistic of rollout_rs")
        return {}
    found = [_bounds(launch, _THRESHOLDS, text) for text in texts]
    return {name: bounds[0] if len(bounds) == 1 else bounds for name, bounds in zip(names, found, strict=True)}


def _items(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def _bounds(launch: Launch, key: str, text: str) -> list[float]:
    """Read "2" or "0.5_2.0". One that is refused has a stand-in, so that the other keys still get their verdicts."""
    try:
        bounds = [float(part) for part in text.split("_")]
    except ValueError:
        bounds = []
    if len(bounds) in (1, 2) and bounds == sorted(bounds) and all(0 < bound < math.inf for bound in bounds):
        return bounds
    launch.refuse(key, "a threshold is a positive number, or a lower and an upper one as in 0.5_2.0")
    return [2.0]
