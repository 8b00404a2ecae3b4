"""Losses on pairs of a chosen and a rejected response."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Preference(NamedTuple):
    """Each is [pairs]."""

    loss: Tensor
    chosen: Tensor
    rejected: Tensor
    """The two implicit rewards. Their difference is the margin."""


def preference_loss(kind: str, log_ratios: Tensor, lengths: Sequence[int], beta: float, gamma: float) -> Preference:
    """log_ratios: [tokens] of log p - log p_ref, or for SimPO of log p. `lengths` has each chosen, then its rejected.

    With h the chosen response's sum less the rejected one's, and m the same of their means over the tokens:

        dpo      -log sigmoid(beta h)
        ipo      (m - 1 / (2 beta))^2
        simpo    -log sigmoid(beta m - gamma)
    """
    responses = log_ratios.split(list(lengths))
    scores = torch.stack([own.sum() if kind == "dpo" else own.mean() for own in responses])
    chosen, rejected = scores[0::2], scores[1::2]
    if kind == "ipo":
        loss = (chosen - rejected - 1 / (2 * beta)).square()
    else:
        loss = -F.logsigmoid(beta * (chosen - rejected) - (gamma if kind == "simpo" else 0.0))
    return Preference(loss, beta * chosen, beta * rejected)
