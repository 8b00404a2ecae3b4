"""What a model does to its head's output: Granite and Cohere scale it, and Gemma caps it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tailrace.model.anatomy import Unsupported, output_head

_SMALL, _LARGE = 2.0**-20, 2.0**30


@dataclass(frozen=True)
class LogitTransform:
    """cap * tanh(scale * x / cap), or scale * x if there is no cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(x.float() * (self.scale / self.cap)) * self.cap
        return x if self.scale == 1 else x.float() * self.scale

    @classmethod
    @torch.no_grad()
    def measure(cls, network: PreTrainedModel, vocabulary: int) -> "LogitTransform":
        """See what the model makes of a tiny and of a huge output. Each family names these settings its own way."""

        def logit(value: float) -> float:
            output = torch.full((1, 2, vocabulary), value)
            with output_head(network).register_forward_hook(lambda *_: output):
                logits = network(input_ids=torch.tensor([[3, 4]]), use_cache=False).logits[0, -1]
            if len(logits) != vocabulary or not torch.allclose(logits, logits[0]):
                raise Unsupported("it treats the logits of some tokens apart from the rest")
            return float(logits[0])

        scale, largest = float(f"{logit(_SMALL) / _SMALL:.6g}"), logit(_LARGE)
        found = cls(scale, largest if largest < scale * _LARGE / 2 else None)
        for value in (-60.0, 5.0, 30.0):  # as a trained model's logits are, and a random one's are not
            if not math.isclose(logit(value), float(found(torch.tensor(value))), rel_tol=1e-4):
                raise Unsupported("it does more to its logits than to scale them and to cap them softly")
        return found
