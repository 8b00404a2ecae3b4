"""From hidden states to a loss's gradients, a few rows at a time: [tokens, vocabulary] never exists at once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.algorithms.divergences import bucketed
from tailrace.device import is_cpu
from tailrace.kernels import cpu
from tailrace.kernels.cpu import matmul
from tailrace.model.kept import Kept, ReducedLogits
from tailrace.model.logits import LogitTransform


class HeadOutput(NamedTuple):
    """What a loss may depend on, for N tokens."""

    logprobs: Tensor
    """[N], of the targets."""
    entropy: Tensor
    """[N]."""
    buckets: Tensor
    """[N, k + 1]: log-probabilities of the chosen ids and of all the rest. [N, 0] if none are chosen."""
    kept_logprobs: Tensor
    """[N], of the targets among the tokens that the sampler kept. The three above are over the whole vocabulary."""
    kept_buckets: Tensor
    """[N, k + 1], among the same: of the sampler's likeliest tokens and of all the rest. [N, 0] if it recorded none."""


ChunkLoss = Callable[[slice, HeadOutput], Tensor]
"""Some rows' share of the loss."""


def chunk_rows(on_cpu: bool) -> int:
    return 256 if on_cpu else 2048


def chunks(hidden: Tensor) -> list[slice]:
    stride = chunk_rows(is_cpu(hidden.device))
    return [slice(start, start + stride) for start in range(0, len(hidden), stride)]


@dataclass(frozen=True)
class Head:
    weight: Tensor
    """[vocabulary, H]."""
    weight_grad: Tensor | None
    """The float32 sum that the weight's gradient is added to. None if it is frozen."""
    temperature: float | Tensor
    """One for all the tokens, or each one's own, [N, 1]."""
    entropy_in_loss: bool = False
    bias: Tensor | None = None
    bias_grad: Tensor | None = None
    transform: LogitTransform = field(default_factory=LogitTransform)
    kept: Kept | None = None
    """None if the sampler kept every token, and recorded nothing of them."""

    @property
    def _is_linear(self) -> bool:
        """Whether the logits are one product times a constant, so that their gradient has a short formula."""
        return self.bias is None and self.transform.cap is None

    @property
    def _divisor(self) -> float | Tensor:
        """What that product is then divided by."""
        return self.temperature / self.transform.scale

    def _chunks(self, hidden: Tensor) -> Iterator[tuple["Head", slice]]:
        """Yield each chunk's rows, with a head that has the temperatures and the kept tokens of those alone."""
        for rows in chunks(hidden):
            temperature = self.temperature[rows] if isinstance(self.temperature, Tensor) else self.temperature
            yield replace(self, temperature=temperature, kept=self.kept[rows] if self.kept else None), rows

    @torch.no_grad()
    def read(self, hidden: Tensor, targets: Tensor, ids: Tensor | None = None) -> HeadOutput:
        """hidden: [N, H]; targets: [N]; ids: [N, k]."""
        return _joined(head._read_chunk(hidden, targets, ids, rows) for head, rows in self._chunks(hidden))

    def backward(self, hidden: Tensor, targets: Tensor, loss_of: ChunkLoss, ids: Tensor | None = None) -> HeadOutput:
        """Backpropagates the loss into `hidden`. Each chunk's gradient is taken while its logits are at hand, so they
        are neither kept nor computed twice."""
        quick = ids is None and self._is_linear and not self.entropy_in_loss
        results = [
            head._by_formula(hidden, targets, loss_of, rows)
            if quick
            else head._by_autograd(hidden, targets, loss_of, ids, rows)
            for head, rows in self._chunks(hidden)
        ]
        hidden.backward(torch.cat([gradient for gradient, _ in results]))
        return _joined(output for _, output in results)

    def backward_whole(
        self, hidden: Tensor, targets: Tensor, loss_of: Callable[[HeadOutput], Tensor], ids: Tensor | None = None
    ) -> HeadOutput:
        """For a loss in which one token's slope depends on others. The logits are computed once more, to find those."""
        leaves = HeadOutput(*(part.requires_grad_() for part in self.read(hidden, targets, ids)))
        slopes = torch.autograd.grad(loss_of(leaves), leaves, materialize_grads=True)

        def tangent(rows: slice, output: HeadOutput) -> Tensor:
            return torch.stack([(slope[rows] * part).sum() for slope, part in zip(slopes, output, strict=True)]).sum()

        return self.backward(hidden, targets, tangent, ids)

    def _read_chunk(self, hidden: Tensor, targets: Tensor, ids: Tensor | None, rows: slice) -> HeadOutput:
        if ids is not None or not self._is_linear:
            return _reading(self._logits(self._product(hidden[rows])), targets, ids, rows, self.kept)
        if self.kept is None:
            return self._errors(hidden[rows], targets[rows])[0]
        reduced = self._reduced(hidden[rows], targets[rows], self.kept)
        return HeadOutput(*reduced.read(reduced.columns))

    def _reduced(self, hidden: Tensor, targets: Tensor, kept: Kept) -> ReducedLogits:
        return ReducedLogits(matmul(hidden, self.weight.T), self._divisor, targets, kept)

    def _product(self, hidden: Tensor) -> Tensor:
        product = matmul(hidden, self.weight.T).float()
        return product if self.bias is None else product.add_(self.bias)

    def _logits(self, product: Tensor) -> Tensor:
        logits = self.transform(product)
        return logits / self.temperature if isinstance(self.temperature, Tensor) or self.temperature != 1 else logits

    def _add_weight_grad(self, logits_grad: Tensor, hidden: Tensor) -> None:
        if self.weight_grad is not None:
            matmul(logits_grad.T, hidden, self.weight_grad, add=True)

    @torch.no_grad()
    def _by_autograd(
        self, hidden: Tensor, targets: Tensor, loss_of: ChunkLoss, ids: Tensor | None, rows: slice
    ) -> tuple[Tensor, HeadOutput]:
        product = self._product(hidden[rows]).requires_grad_()
        with torch.enable_grad():
            output = _reading(self._logits(product), targets, ids, rows, self.kept)
            (logits_grad,) = torch.autograd.grad(loss_of(rows, output), product)
        if self.bias_grad is not None:
            self.bias_grad.add_(logits_grad.sum(0))
        return self._through_product(logits_grad.to(hidden.dtype), hidden[rows], output)

    def _through_product(self, product_grad: Tensor, hidden: Tensor, output: HeadOutput) -> tuple[Tensor, HeadOutput]:
        self._add_weight_grad(product_grad, hidden)
        return matmul(product_grad, self.weight), HeadOutput(*(part.detach() for part in output))

    @torch.no_grad()
    def _by_formula(
        self, hidden: Tensor, targets: Tensor, loss_of: ChunkLoss, rows: slice
    ) -> tuple[Tensor, HeadOutput]:
        """When few tokens' log-probabilities are in the loss, a buffer or two and a few passes are enough."""
        if self.kept is not None:
            reduced = self._reduced(hidden[rows], targets[rows], self.kept)
            with torch.enable_grad():
                output = HeadOutput(*reduced.read(reduced.columns.requires_grad_()))
                (slopes,) = torch.autograd.grad(loss_of(rows, output), reduced.columns)
            return self._through_product(reduced.product_grad(slopes), hidden[rows], output)
        output, error = self._errors(hidden := hidden[rows], targets[rows])
        with torch.enable_grad():
            leaf = output.logprobs.clone().requires_grad_()
            (slope,) = torch.autograd.grad(loss_of(rows, output._replace(logprobs=leaf, kept_logprobs=leaf)), leaf)
        # d log p(target) / d logits = (onehot - p) / temperature. The factors go on the narrow side of each product.
        factor = -slope[:, None] / self._divisor
        self._add_weight_grad(error, (hidden * factor).to(hidden.dtype))
        return (matmul(error, self.weight) * factor).to(hidden.dtype), output

    def _errors(self, hidden: Tensor, targets: Tensor) -> tuple[HeadOutput, Tensor]:
        """Also returns p - onehot(target), [N, vocabulary]."""
        if cpu.supports(hidden.device):
            error = matmul(hidden, self.weight.T)
            logprobs, entropy = cpu.softmax_error_(error, targets, self._divisor)
        else:
            everything, target = self._logits(self._product(hidden)).log_softmax(1), targets[:, None]
            error = everything.exp()
            logprobs, entropy = everything.gather(1, target)[:, 0], -everything.mul_(error).sum(1)
            error = error.scatter_add_(1, target, error.new_full(target.shape, -1)).to(hidden.dtype)
        nothing = logprobs.new_zeros(len(logprobs), 0)
        return HeadOutput(logprobs, entropy, nothing, logprobs, nothing), error


def _reading(logits: Tensor, targets: Tensor, ids: Tensor | None, rows: slice, kept: Kept | None) -> HeadOutput:
    logprobs = logits.log_softmax(1)
    of_targets, nothing = logprobs.gather(1, targets[rows, None])[:, 0], logprobs.new_zeros(len(logprobs), 0)
    return HeadOutput(
        of_targets,
        -torch.linalg.vecdot(logprobs.exp(), logprobs),
        nothing if ids is None else bucketed(logprobs, ids[rows]),
        *(kept.read(logprobs, targets[rows]) if kept else (of_targets, nothing)),
    )


def _joined(readings: Iterable[HeadOutput]) -> HeadOutput:
    return HeadOutput(*map(torch.cat, zip(*readings, strict=True)))
