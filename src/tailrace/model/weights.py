"""Replacing an inference model's weights, by the names of the trainer's parameters."""

from collections.abc import Callable, MutableMapping

from torch import Tensor, nn

Change = Tensor | Callable[[Tensor], None]
"""A parameter's new value, or what turns the old one into it in place."""


def apply_change(change: Change, tensor: Tensor) -> None:
    if callable(change):
        change(tensor)
    else:
        tensor.copy_(change)


def prepare_swap(model: nn.Module, changes: MutableMapping[str, Change]) -> Callable[[], None]:
    """Brings the changes to the model's device, and leaves the model as it is. Returns the rest, which writes them.

    Both empty what they take from as they go, so that its memory is used again. A parameter stays where it is, since
    a captured graph has its address.
    """
    parameters, ready = dict(model.named_parameters()), []
    while changes:
        name, change = changes.popitem()
        if name in parameters:
            ready.append((parameters[name].detach(), change if callable(change) else change.to(parameters[name])))

    def swap() -> None:
        while ready:
            parameter, change = ready.pop()
            apply_change(change, parameter)

    return swap
