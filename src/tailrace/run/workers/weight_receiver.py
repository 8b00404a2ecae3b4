"""Weights from a sharded trainer. Each shard publishes its own rows, so none ever has the whole model."""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from tailrace.comm import WeightReceiver
from tailrace.comm.deltas import Update
from tailrace.model.weights import Change, apply_change
from tailrace.run.plan import WEIGHTS, Plan

_Changes = dict[int, list[Change]]
"""To one parameter, by shard and in order."""


class Receiver:
    """As a `WeightReceiver`, however many shards there are. An update has the same version from all of them."""

    def __init__(self, plan: Plan) -> None:
        shards = range(plan.settings.train.shards)
        self._receivers = [WeightReceiver(plan.comm_address, f"{WEIGHTS}/{shard}") for shard in shards]
        self._holders: dict[str, int] = {}  # how many shards have rows of each parameter

    def receive(self, timeout_s: float) -> Update:
        if len(self._receivers) == 1:
            return self._receivers[0].receive(timeout_s)
        versions: dict[int, int] = {}
        found: dict[str, _Changes] = defaultdict(lambda: defaultdict(list))
        while len(versions) < len(self._receivers) or len(set(versions.values())) > 1:
            shard = min(range(len(self._receivers)), key=lambda shard: versions.get(shard, -1))
            update = self._receivers[shard].receive(timeout_s)
            versions[shard] = update.version
            for name, change in update.changes.items():
                found[name][shard] = [*found[name][shard], change] if callable(change) else [change]
                self._holders[name] = max(shard + 1, self._holders.get(name, 0))
        return Update(versions[0], {name: self._joined(name, found.pop(name)) for name in list(found)})

    def _joined(self, name: str, changes: _Changes) -> Change:
        whole = [own[0] for _, own in sorted(changes.items()) if len(own) == 1 and isinstance(own[0], Tensor)]
        if len(whole) == self._holders[name]:
            return torch.cat(whole)
        return partial(_apply, changes, len(self._receivers))


def _apply(changes: _Changes, shards: int, tensor: Tensor) -> None:
    rows = tensor.detach().chunk(shards)  # as FSDP2 divides them
    for shard, own in changes.items():
        for change in own:
            apply_change(change, rows[shard])
