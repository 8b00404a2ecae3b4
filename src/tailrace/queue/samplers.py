"""Samplers choose which of the ready rows a `get_meta` gets. One runs inside the controller, under its lock."""

import heapq
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby, islice
from typing import Any

Choice = tuple[list[int], list[int]]
"""The rows to hand out, and those to mark as taken."""
_Key = tuple[str, str, int, int]  # partition, task, dp_rank, batch_index


class BaseSampler(ABC):
    """`sample` gets the call's `sampling_config` as keywords, with `task_name`, `partition_id`, `min_size` and
    `partition`, which has `get_custom_meta(global_indexes)`. Choosing no rows makes the call wait."""

    def __init__(self) -> None:
        self._states: dict[Any, Any] = {}
        """Plain values by partition, that checkpoints save and `clear_partition` drops."""

    @abstractmethod
    def sample(self, ready_indexes: list[int], batch_size: int, *args: Any, **kwargs: Any) -> Choice: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Choice:
        return self.sample(*args, **kwargs)

    def has_cached_result(
        self, partition_id: str, task_name: str, sampling_config: Mapping[str, Any] | None = None
    ) -> bool:
        """Whether `sample` has an answer to this call even when too few rows are ready. By default, whether it has
        kept one in `_states[partition_id][task_name][dp_rank][batch_index]`."""
        config, by_task = sampling_config or {}, vars(self).get("_states", {}).get(partition_id, {})
        kept = by_task.get(task_name, {}).get(config["dp_rank"], ()) if "dp_rank" in config else ()
        return config.get("batch_index") in kept

    def forget(self, global_indexes: Iterable[int], task_name: str | None) -> None:  # noqa: B027
        """These rows were cleared or, for this task (None: for any), reset or their lease has ended."""

    def clear_cache(self, partition_id: str) -> None:
        vars(self).get("_states", {}).pop(partition_id, None)

    def save_checkpoint(self) -> dict[str, Any]:
        return {"_states": vars(self).get("_states", {})}

    def load_checkpoint(self, state: dict[str, Any]) -> None:
        self._states = state["_states"]


class SequentialSampler(BaseSampler):
    """The oldest rows."""

    def sample(self, ready_indexes: Iterable[int], batch_size: int, *args: Any, **kwargs: Any) -> Choice:
        rows = list(islice(ready_indexes, batch_size))
        return rows, rows


class GRPOGroupNSampler(BaseSampler):
    """Whole groups: a partition's first n rows are one, its next n another. Calls with the same `dp_rank` and
    `batch_index` get the same rows, until those are cleared or their lease ends."""

    def __init__(self, n_samples_per_prompt: int = 1) -> None:
        super().__init__()
        if n_samples_per_prompt < 1:
            raise ValueError(f"n_samples_per_prompt must be positive, not {n_samples_per_prompt}")
        self.n_samples_per_prompt = n_samples_per_prompt
        self._batches: dict[_Key, list[int]] = {}
        self._promised: dict[str, dict[int, _Key]] = {}  # by task, then row

    def sample(
        self, ready_indexes: Iterable[int], batch_size: int, task_name: str = "", partition_id: str = "", **config: Any
    ) -> Choice:
        key = self._key(partition_id, task_name, config)
        if key in self._batches:
            rows = list(self._batches[key])
            return rows, rows
        if batch_size % self.n_samples_per_prompt:
            raise ValueError(
                f"batch_size ({batch_size}) must be a multiple of n_samples_per_prompt ({self.n_samples_per_prompt})"
            )
        promised = self._promised.get(task_name, {})
        free = sorted(ready_indexes) if isinstance(ready_indexes, list) else ready_indexes
        groups = self._groups((row for row in free if row not in promised), config.get("partition"))
        rows = self._choose(groups, batch_size // self.n_samples_per_prompt, key, config)
        return rows, rows

    def has_cached_result(
        self, partition_id: str, task_name: str, sampling_config: Mapping[str, Any] | None = None
    ) -> bool:
        return self._key(partition_id, task_name, sampling_config or {}) in self._batches

    def forget(self, global_indexes: Iterable[int], task_name: str | None) -> None:
        for task, promised in list(self._promised.items()):
            for row in global_indexes if task_name in (None, task) else ():
                if (key := promised.pop(row, None)) is not None:
                    self._batches[key].remove(row)
                    if not self._batches[key]:
                        del self._batches[key]
            if not promised:
                del self._promised[task]

    def clear_cache(self, partition_id: str) -> None:
        for key in [key for key in self._batches if key[0] == partition_id]:
            self.forget(list(self._batches[key]), key[1])

    def save_checkpoint(self) -> dict[str, Any]:
        return {"batches": [[list(key), list(rows)] for key, rows in self._batches.items()]}

    def load_checkpoint(self, state: dict[str, Any]) -> None:
        self._batches, self._promised = {}, {}
        for key, rows in state["batches"]:
            self._promise(tuple(key), rows)

    def _key(self, partition_id: str, task_name: str, config: Mapping[str, Any]) -> _Key | None:
        rank, index = config.get("dp_rank"), config.get("batch_index")
        if rank is None or index is None:
            return None
        if not (isinstance(rank, int) and isinstance(index, int) and rank >= 0):
            raise ValueError(
                f"dp_rank must be greater than or equal to 0 and batch_index whole, not {rank!r} and {index!r}"
            )
        return partition_id, task_name, rank, index

    def _groups(self, rows: Iterable[int], partition: Any) -> Iterator[list[int]]:
        """What is left of a group that was partly acknowledged counts as a group. Outside a queue there is no partition
        to say where groups begin, and any n consecutive ids are one."""
        size = self.n_samples_per_prompt
        if hasattr(partition, "place"):
            for _, run in groupby(rows, lambda row: partition.place(row) // size):
                if len(group := list(islice(run, size))) == size or all(map(partition.came_back, group)):
                    yield group
        else:
            for _, pairs in groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
                yield from map(list, zip(*[(row for _, row in pairs)] * size, strict=False))

    def _choose(
        self, groups: Iterator[list[int]], wanted: int, key: _Key | None, config: Mapping[str, Any]
    ) -> list[int]:
        rows = list(chain.from_iterable(islice(groups, wanted)))
        if len(rows) < config.get("min_size", wanted * self.n_samples_per_prompt):
            return []
        if key and rows:
            self._promise(key, rows)
        return rows

    def _promise(self, key: _Key, rows: list[int]) -> None:
        self._batches[key] = list(rows)
        self._promised.setdefault(key[1], {}).update(dict.fromkeys(rows, key))


class RankAwareSampler(GRPOGroupNSampler):
    """The oldest rows, and the same ones for every call with the same `dp_rank` and `batch_index`."""

    def __init__(self) -> None:
        super().__init__(1)

    def _key(self, partition_id: str, task_name: str, config: Mapping[str, Any]) -> _Key | None:
        if (key := super()._key(partition_id, task_name, config)) is None:
            raise ValueError("RankAwareSampler needs dp_rank and batch_index in sampling_config")
        return key


class SeqlenBalancedSampler(GRPOGroupNSampler):
    """Deals whole groups to `dp_size` ranks at once: as many to each, with sums of `total_lengths` (from the custom
    metadata) as even as it can. The other ranks' rows are kept for them."""

    def __init__(self, n_samples_per_prompt: int = 1, dp_size: int = 1) -> None:
        super().__init__(n_samples_per_prompt)
        if dp_size < 1:
            raise ValueError(f"dp_size must be positive, not {dp_size}")
        self.dp_size = dp_size

    def _key(self, partition_id: str, task_name: str, config: Mapping[str, Any]) -> _Key | None:
        key = super()._key(partition_id, task_name, config)
        if key is None or key[2] >= self.dp_size:
            raise ValueError(
                f"SeqlenBalancedSampler needs batch_index, and a dp_rank below {self.dp_size}, in sampling_config"
            )
        return key

    def _choose(
        self, groups: Iterator[list[int]], wanted: int, key: _Key | None, config: Mapping[str, Any]
    ) -> list[int]:
        assert key is not None
        ranks = [(key[0], key[1], rank, key[3]) for rank in range(self.dp_size)]
        keys = [rank for rank in ranks if rank not in self._batches]  # all of them, unless one's lease was lost
        chosen = list(islice(groups, wanted * len(keys)))
        each = len(chosen) // len(keys)
        if not each or each * self.n_samples_per_prompt < config.get("min_size", wanted * self.n_samples_per_prompt):
            return []
        chosen, partition = chosen[: each * len(keys)], config.get("partition")
        known = partition.get_custom_meta(chain.from_iterable(chosen)) if partition else {}
        lengths = [sum(known.get(row, {}).get("total_lengths", 1) for row in group) for group in chosen]
        for rank_key, share in zip(keys, balance(lengths, len(keys)), strict=True):
            self._promise(rank_key, [row for index in sorted(share) for row in chosen[index]])
        return list(self._batches[key])


def balance(lengths: list[int], ranks: int) -> list[list[int]]:
    """Equally many indexes for each rank, by the largest differencing method (Karmarkar and Karp): start from rounds of
    one item a rank, and keep joining the two most uneven rounds, heaviest share to lightest."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    rounds = [[(lengths[index], [index]) for index in order[at : at + ranks]] for at in range(0, len(order), ranks)]
    heap = sorted((shares[0][0] - shares[-1][0], shares) for shares in rounds)
    while len(heap) > 1:
        (_, first), (_, second) = heapq.heappop(heap), heapq.heappop(heap)
        shares = sorted((a + b, ours + theirs) for (a, ours), (b, theirs) in zip(first, second[::-1], strict=True))
        heapq.heappush(heap, (shares[0][0] - shares[-1][0], shares))
    return [indexes for _, indexes in heap[0][1]]


BUILT_IN: dict[str, type[BaseSampler]] = {
    kind.__name__: kind for kind in (SequentialSampler, GRPOGroupNSampler, RankAwareSampler, SeqlenBalancedSampler)
}


def make_sampler(given: object, kwargs: Mapping[str, Any]) -> BaseSampler:
    """From an instance, a class, a built-in's name or `module:Class`."""
    try:
        kind = BUILT_IN.get(given) or pkgutil.resolve_name(given) if isinstance(given, str) else given
        sampler = kind(**kwargs) if isinstance(kind, type) else kind
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"sampler {given!r} cannot be made: {error}. Built in are {', '.join(BUILT_IN)}") from error
    if not isinstance(sampler, BaseSampler):
        raise ValueError(f"sampler {given!r} is not a BaseSampler")
    return sampler
