"""The rows of `algorithm=sft` or `algorithm=dpo`, each as a prompt that has the whole row's tree of tokens."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import msgspec

from tailrace.data.images import ImageFile
from tailrace.data.layout import Example, Layout
from tailrace.data.length import far_too_long, most_characters
from tailrace.data.messages import Message, image_count, text_of
from tailrace.data.prompts import FIT_ROWS, PromptSet
from tailrace.data.supervised import SupervisedLayout, Transcript, is_trained
from tailrace.data.turns import Turn, TurnWriter, as_tree, thoughts_of
from tailrace.errors import InputError
from tailrace.group import Prompt
from tailrace.model.images import Size

_NO_TEMPLATE = (
    "it has messages, but model.path has no chat template. Give the text of one with "
    "data.template_options.chat_template, start from an instruction-tuned model, or give prompts and completions as "
    "text"
)


class TranscriptSet(PromptSet):
    """A row is too long if a turn has more than `max_response_tokens`, or what precedes one more than `max_tokens`."""

    def __init__(
        self,
        paths: Sequence[Any],
        tokenizer: Any,
        *,
        stop_tokens: Collection[int],
        max_response_tokens: int,
        pairs: bool = False,
        completion_key: str = "completion",
        prompts_suffice: bool = False,
        **options: Any,
    ) -> None:
        self._tokenizer, self._stop_tokens, self._max_response_tokens = tokenizer, stop_tokens, max_response_tokens
        self._kind = pairs, completion_key, prompts_suffice
        super().__init__(paths, tokenizer, **options)

    def _prepare(self) -> None:
        pairs, completion_key, prompts_suffice = self._kind
        self._layout: Layout = SupervisedLayout(
            **msgspec.structs.asdict(self._layout),
            pairs=pairs,
            completion_key=completion_key,
            prompts_suffice=prompts_suffice,
        )
        self._writer = TurnWriter(self._template, self._tokenizer, self._stop_tokens)

    def _prompt(self, row: int, example: Example, images: list[ImageFile]) -> Prompt | None:
        if not isinstance(example, Transcript):
            return super()._prompt(row, example, images)
        if not (turns := self._turns(row, example, images)):
            return None
        first = len(_trained_in_prompt(example))
        asked = [message for message in example.messages if message["role"] == "user"] or example.messages
        own = [[turn for turn in turns[first:] if turn.response == side] for side in range(len(example.completions))]
        fields = {name: getattr(example, name) for name in Example.__struct_fields__}
        fields["images"] = [image.data for image in images]
        fields["responses"] = ["\n\n".join(map(self._text, side)) for side in own]
        return Prompt(row, turns[first].context, text_of(asked[-1]), segments=as_tree(turns), **fields)

    def _tokens(self, row: int, example: Example, images: list[ImageFile] | None = None) -> list[int] | None:
        if not isinstance(example, Transcript):
            return super()._tokens(row, example, images)
        turns = self._turns(row, example, images or self._images(row, example))
        return turns[-1].context if turns else None

    def _shape(self, example: Example) -> Hashable:
        if not isinstance(example, Transcript):
            return super()._shape(example)
        kinds = [
            (each["role"], type(each["content"]), len(each.get("tool_calls") or ()), bool(thoughts_of(each)))
            for messages in (example.messages, *example.completions)
            for each in messages
        ]
        return bool(example.tools), example.as_text, *kinds

    def _check_one_fits(self, names: str) -> None:
        count = min(len(self), FIT_ROWS)
        if not any(self.get(sample * len(self) // count) for sample in range(count)):
            raise InputError(
                f"{names}: no row fits. A turn of the assistant may have rollout.max_response_tokens="
                f"{self._max_response_tokens}, and all that precedes it data.max_prompt_tokens={self._max_tokens}"
            )

    def _turns(self, row: int, example: Transcript, images: list[ImageFile]) -> list[Turn]:
        """Return none if the row is too long."""
        limit = self._max_tokens + self._max_response_tokens
        everything = [message for messages in (example.messages, *example.completions) for message in messages]
        if sum(len(text_of(message).strip()) for message in everything) > most_characters(limit):
            return []
        turns = []
        with self._naming(row):
            if not self._template.exists and not example.as_text and example.completions:
                raise ValueError(_NO_TEMPLATE)
            for response, before, message in _trained(example):
                sizes = [image.size for image in images[: sum(map(image_count, before))]]
                context, written = self._texts(example, before, message, sizes)
                if far_too_long(context + written, limit, self._template.encode):
                    return []
                context_tokens = self._template.prompt_tokens(context)
                tokens = self._writer.tokens(context, context_tokens, written)
                if len(context_tokens) > self._max_tokens or len(tokens) > self._max_response_tokens:
                    return []
                turns.append(Turn(context_tokens, tokens, response))
            if images and turns:
                self._check_places_of_images(turns)
        return turns

    def _texts(self, example: Transcript, before: list[Message], turn: Message, sizes: list[Size]) -> tuple[str, str]:
        if not example.raw:
            return self._writer.texts(before, turn, example.tools, sizes)
        context, written = (self._template.without_media_tokens(text_of(each)) for each in (before[0], turn))
        return context, written + self._tokenizer.decode(self._template.end_of_turn(self._stop_tokens))

    def _check_places_of_images(self, turns: list[Turn]) -> None:
        """The record has one place for each image, on all its paths."""
        assert self._vision is not None
        last = turns[-1].context
        end = len(last) - last[::-1].index(self._vision.processor.image_token_id)
        for turn in turns:
            start = (turn.context + turn.tokens)[:end]
            if start != last[: len(start)]:
                raise ValueError(
                    "an image follows a turn that the chat template rewrites once it is not the last. Put the images "
                    "in the first message, or give the row as a prompt and a completion"
                )

    def _text(self, turn: Turn) -> str:
        return self._tokenizer.decode([token for token in turn.tokens if token not in self._stop_tokens])


def _trained_in_prompt(example: Transcript) -> list[int]:
    return [place for place, each in enumerate(example.messages) if example.whole and place and is_trained(each)]


def _trained(example: Transcript) -> Iterator[tuple[int, list[Message], Message]]:
    """Yield each turn that is trained on: its response, the messages before it, and itself."""
    for place in _trained_in_prompt(example):
        yield 0, example.messages[:place], example.messages[place]
    for response, completion in enumerate(example.completions):
        for place, message in enumerate(completion):
            if is_trained(message):
                yield response, [*example.messages, *completion[:place]], message
