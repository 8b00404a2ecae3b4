"""Images, from the vision tower into the language model.

`encode` runs the model's own code up to the call of its decoder, and keeps what that was given for the image tokens.
`with_media` puts the same back, into a row in which the tokens lie anywhere. So a tower runs once for a whole group,
and no family's way of joining it to its decoder is written here.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedModel

from tailrace.group import Media, Prompt
from tailrace.model import anatomy
from tailrace.model.anatomy import Unsupported
from tailrace.model.attention import MediaRows, visibility

CACHE_BYTES = 256 * 2**20

_CARRIED = {"inputs_embeds", "position_ids", "attention_mask", "visual_pos_masks", "deepstack_visual_embeds"}


def image_token(network: PreTrainedModel) -> int:
    if (token := getattr(network.config, "image_token_id", None)) is None:
        raise Unsupported("its configuration names no image token")
    return token


def encode(network: PreTrainedModel, inputs: Mapping[str, Tensor]) -> Media:
    """`inputs` are the processor's, for one prompt that does not end in an image."""
    _, given = anatomy.arguments_of(anatomy.decoder(network), lambda: network(**inputs, use_cache=False))
    if unknown := [name for name, value in given.items() if isinstance(value, Tensor) and name not in _CARRIED]:
        raise Unsupported(f"its decoder takes images through {unknown[0]}")
    places = (inputs["input_ids"][0] == image_token(network)).nonzero()[:, 0]
    end = int(places[-1]) + 2
    embeddings = given["inputs_embeds"][0, places]
    added = [each.to(embeddings.dtype) for each in given.get("deepstack_visual_embeds") or ()]
    rotary = torch.arange(end) if given.get("position_ids") is None else given["position_ids"][..., :end]
    places = places.cpu()
    reach = _reach(given.get("attention_mask"), places, inputs["input_ids"].shape[1], embeddings.device)
    return Media(places, reach, torch.stack([embeddings, *added], 1), rotary.reshape(-1, end)[-3:].cpu())


def _reach(masks: Any, places: Tensor, length: int, device: torch.device) -> Tensor:
    """Ask the masks that the model has made how far ahead each image token sees."""
    found = [places]
    if isinstance(masks, dict):
        keys = torch.arange(length, device=device)
        found = [(visibility(mask, places.to(device), keys) * keys).amax(1).cpu() for mask in masks.values()]
    if any(not torch.equal(each, found[0]) for each in found):
        raise Unsupported("an image attends both ways in only some of its layers")
    return found[0]


class Encoder:
    """A model's own tower. While that is frozen, the images that it saw last are not encoded again."""

    def __init__(
        self,
        network: PreTrainedModel,
        model_inputs: Callable[[list[int], list[bytes]], dict[str, Tensor]],
        frozen: bool,
    ) -> None:
        self._network, self._model_inputs, self._frozen = network, model_inputs, frozen
        self._known: OrderedDict[int, Media] = OrderedDict()
        self._bytes = 0

    def __call__(self, prompt: Prompt) -> Media:
        """Raises ValueError if the prompt does not have the tokens that this model's processor gives its images."""
        token = image_token(self._network)
        if token not in prompt.tokens:
            raise ValueError("it has images, but none of the model's image tokens")
        if not self._frozen:
            return self._encode(prompt)
        before = prompt.tokens[: len(prompt.tokens) - prompt.tokens[::-1].index(token)]
        key = xxhash.xxh3_128_intdigest(repr([before, *map(xxhash.xxh3_128_digest, prompt.images)]).encode())
        if key not in self._known:
            with torch.no_grad():
                media = self._encode(prompt)
            self._known[key] = Media(media.places, media.reach, media.features.cpu(), media.rotary)
            self._bytes += media.features.nbytes
        self._known.move_to_end(key)
        while self._bytes > CACHE_BYTES and len(self._known) > 1:
            self._bytes -= self._known.popitem(last=False)[1].features.nbytes
        return self._known[key]

    def _encode(self, prompt: Prompt) -> Media:
        like = self._network.get_input_embeddings().weight
        inputs = {
            name: value.to(like.device, like.dtype if value.is_floating_point() else value.dtype)
            for name, value in self._model_inputs(prompt.tokens, prompt.images).items()
        }
        return encode(self._network, inputs)


def image_rows(media: MediaRows, positions: Tensor) -> list[tuple[Tensor, Tensor, Media]]:
    """For each stretch, return the rows that are image tokens, and which of its media's tokens they are."""
    found = []
    for rows, own in media:
        numbers = torch.searchsorted(own.places, positions[rows]).clamp(max=len(own.places) - 1)
        (places,) = (own.places[numbers] == positions[rows]).nonzero(as_tuple=True)
        if len(places):
            found.append((rows.start + places, numbers[places], own))
    return found


def reach_of(media: MediaRows, positions: Tensor) -> Tensor | None:
    """Return the last position that each row sees, [T], or None if that is its own for all of them."""
    reach = positions.clone()
    for rows, numbers, own in image_rows(media, positions):
        reach[rows] = own.reach[numbers]
    return None if torch.equal(reach, positions) else reach


def with_media(decoder: nn.Module, media: MediaRows, positions: Tensor) -> AbstractContextManager[Any]:
    """Within this block, the decoder gets the images' features and rotary positions. `positions` is on the CPU."""
    rotary = positions.repeat(len(media[0][1].rotary), 1)
    for rows, own in media:
        columns = positions[rows].clamp(max=own.rotary.shape[1] - 1)
        rotary[:, rows] = own.rotary[:, columns] + (positions[rows] - columns)
    images = image_rows(media, positions)

    def give(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        embeddings = kwargs["inputs_embeds"]
        changes: dict[str, Any] = {
            "position_ids": (rotary if len(rotary) == 1 else rotary[:, None]).to(embeddings.device)
        }
        if images:
            rows = torch.cat([rows for rows, _, _ in images]).to(embeddings.device)
            features = torch.cat([own.features[numbers].to(embeddings) for _, numbers, own in images])
            first, *added = features.unbind(1)
            changes["inputs_embeds"] = embeddings.index_copy(1, rows, first[None])
            if added:
                is_image = embeddings.new_zeros(1, len(positions), dtype=torch.bool).index_fill_(1, rows, True)
                changes |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": added}
        return args, kwargs | changes

    return decoder.register_forward_pre_hook(give, with_kwargs=True)
