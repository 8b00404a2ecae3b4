"""What a layer asks of attention, whichever path computes it."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Scores:
    """How the products of queries and keys become the logits of a softmax."""

    scale: float
    window: int | None = None
    """With a window of 4, position 9 sees 6 to 9."""
    cap: float | None = None
    """A soft cap, as in Gemma 2: after scaling, each score s becomes cap * tanh(s / cap)."""
    sinks: Tensor | None = None
    """[heads], as in gpt-oss: one more logit in each head's softmax, which has no value. It gets a gradient."""


def sinks_gradient(sinks: Tensor, log_mass: Tensor, out: Tensor, grad: Tensor) -> Tensor:
    """sinks: [heads]; log_mass: [T, heads], with the sinks in it; out and its gradient: [T, heads, d] -> [heads].

    A sink is a key whose value is 0, so its logit's gradient is minus its weight times dO . O.
    """
    weights = (sinks.float() - log_mass).exp()
    return -(weights * (grad.float() * out.float()).sum(-1)).sum(0)
