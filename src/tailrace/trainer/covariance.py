"""The tokens that clip-cov and KL-cov restrain in an update.

They are chosen over the whole update, before it is divided among trainers and micro-batches, and by the sampler's
log-probabilities. Those of the trainer's own pass are rounded differently in each division, which would change the
choice.
"""

from collections.abc import Sequence

import torch

from tailrace.algorithms.selection import covariances, largest, some_within
from tailrace.config.settings import Settings
from tailrace.group import Group
from tailrace.trainer.parts import set_field


def mark_restrained(groups: Sequence[Group], settings: Settings, update: int) -> None:
    """Add the per-token field "restrained" to the groups of one update, whose number within its step is `update`."""
    algorithm = settings.algorithm
    logprobs = torch.cat([group.per_token["rollout_logprobs"] for group in groups])
    values = covariances(logprobs, torch.cat([group.per_token["advantage"] for group in groups]))
    if algorithm.loss == "clip_cov":
        # Every trainer, and a resumed run, draws the same tokens.
        seed = f"{settings.seed}/{update}/{[(group.prompt.row, group.versions()) for group in groups]}"
        marks = some_within(values, algorithm.cov_fraction, algorithm.cov_bounds, seed)
    elif update == 0 and algorithm.correction != "ratio":
        # Here p is still p_old, and the penalty's slope would be the sign of a rounding error.
        marks = torch.zeros_like(values, dtype=torch.bool)
    else:
        marks = largest(values, algorithm.cov_fraction)
    set_field(groups, "restrained", marks)
