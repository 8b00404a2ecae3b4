"""Between a checkpoint's keys and a network's names, by transformers' own conversion mapping.

A key is often only renamed. But a mixture's experts are stored one by one and computed with as one tensor, and other
tensors are split, transposed or permuted. So the unit is a `Bundle`: some keys that together make some names.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from tailrace.errors import InputError


@dataclass(eq=False)
class Bundle:
    names: list[str]
    converter: Any = None
    """Without one, a single key holds the single name as it is."""
    patterns: dict[str, str] = field(default_factory=dict)
    """The keys, in transformers' order, each with the converter's pattern that it matches."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The keys, by what the converter sees them as."""


class Conversion:
    def __init__(self, network: PreTrainedModel, stored: Mapping[str, torch.Size]) -> None:
        """`network` may be on the meta device. Keys that it has no use for are in no bundle."""
        self._network, self._stored = network, stored
        self._shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
        self.bundles: dict[str, Bundle] = {}  # by each of their names
        mapping = get_model_conversion_mapping(network)
        renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
        converters = [each for each in mapping if isinstance(each, WeightConverter)]
        for key in sorted(stored, key=dot_natural_key):
            self._add(key, renamings, converters)
        for bundle in list(self.bundles.values()):
            if bundle.converter:  # of several names, a key leads to only the first
                first = bundle.converter.target_patterns[0]
                bundle.names = [bundle.names[0].replace(first, each, 1) for each in bundle.converter.target_patterns]
                self.bundles |= dict.fromkeys(bundle.names, bundle)

    def to_names(self, bundle: Bundle, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Make the bundle's tensors as the network has them. `read` gives the value of a key."""
        if not bundle.converter:
            return {bundle.names[0]: read(next(iter(bundle.patterns)))}
        converter = copy.deepcopy(bundle.converter)
        for key, pattern in bundle.patterns.items():
            converter.add_tensor(bundle.names[0], key, pattern, read(key))
        return self._run(converter, bundle.names[0])

    def to_keys(self, bundle: Bundle, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Make the bundle's tensors as the files have them, from the value of each of its names."""
        if not bundle.converter:
            return {next(iter(bundle.patterns)): values[bundle.names[0]]}
        reverse = bundle.converter.reverse_transform()
        for operation in reverse.operations:
            if getattr(operation, "check_dims", False):  # it would go by the network's shape, and not by the file's
                operation.check_dims = self._stored[next(iter(bundle.patterns))] == self._shapes[bundle.names[0]]
        for name in bundle.names:
            first, pattern = reverse.rename_source_key(name)
            reverse.add_tensor(first, name, pattern, values[name])
        return {bundle.renamed.get(key, key): tensor for key, tensor in self._run(reverse, first).items()}

    def as_stored(
        self, tensors: Iterable[tuple[str, Tensor]], other: Callable[[str], Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Turn named tensors into keyed ones as they come. `other` gives a name that a bundle needs and never got."""
        waiting: dict[Bundle, dict[str, Tensor]] = {}
        for name, tensor in tensors:
            bundle = self.bundles[name]
            waiting.setdefault(bundle, {})[name] = tensor
            if len(waiting[bundle]) == len(bundle.names):
                yield from self.to_keys(bundle, waiting.pop(bundle)).items()
        for bundle, values in waiting.items():
            values |= {name: other(name) for name in bundle.names if name not in values}
            yield from self.to_keys(bundle, values).items()

    def check(self, bundle: Bundle) -> None:
        """Refuse a bundle whose keys are not just those that its names would be written as. It reads no weights."""
        blanks = {name: torch.empty(self._shapes[name], device="meta") for name in bundle.names}
        try:
            expected = {key: tensor.shape for key, tensor in self.to_keys(bundle, blanks).items()}
        except Exception as error:
            raise InputError(
                f"model.path: transformers cannot turn {bundle.names[0]} back into the tensors of the model's files, "
                f"so the trained model could not be exported ({error})"
            ) from error
        for key in [*expected, *bundle.patterns]:
            if key not in bundle.patterns:
                raise InputError(f"model.path lacks some of its weights, such as {key}")
            if self._stored[key] != expected.get(key):
                shape = list(self._stored[key])
                raise InputError(f"model.path: {key} has the shape {shape}, which config.json does not give it")

    def _add(self, key: str, renamings: list[Any], converters: list[Any]) -> None:
        prefix = self._network.base_model_prefix
        name, pattern = rename_source_key(key, renamings, converters, prefix, self._shapes)
        if name not in self._shapes and key in self._shapes:  # it has the network's name already
            name, pattern = key, None
        if name not in self._shapes:
            return
        bundle = self.bundles.setdefault(name, Bundle([name]))
        if bundle.patterns and not (pattern and bundle.converter):
            raise InputError(f"model.path has both {next(iter(bundle.patterns))} and {key}, which are the same weight")
        bundle.patterns[key] = pattern or key
        if pattern:
            renamed, _ = rename_source_key(key, renamings, [])
            bundle.converter = next(each for each in converters if each.rename_source_key(renamed)[1])
            # The name may have gained or lost the base model's prefix, and the reverse starts from the name.
            bare, _ = bundle.converter.rename_source_key(renamed)
            if len(name) > len(bare):
                renamed = f"{prefix}.{renamed}"
            elif len(name) < len(bare):
                renamed = renamed.removeprefix(f"{prefix}.")
            bundle.renamed[renamed] = key

    def _run(self, converter: Any, first: str) -> dict[str, Tensor]:
        made = converter.convert(first, model=self._network, config=self._network.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}
