"""What a row means, in verl's layout or the plain one. A broken row raises ValueError; the caller knows its place."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from tailrace.data.cells import as_json, as_nested, as_text, check_depth, is_blank
from tailrace.data.images import Reference, holds_image, is_other_text, references
from tailrace.data.messages import Message as Message
from tailrace.data.messages import as_messages, ends_with_assistant
from tailrace.data.rows import Row
from tailrace.system.values import pack
from tailrace.usercode import testcases

# The columns that are looked for when none is named. A run's config.yaml spells them out, so they need not exist.
ANSWER = "answer"
IMAGES, IMAGE = "images", "image"
TRANSCRIPTS, CHOSEN, REJECTED = ("messages", "conversations"), "chosen", "rejected"


class Example(msgspec.Struct, frozen=True):
    """A row that has been understood but not yet tokenised."""

    messages: list[Message]
    tools: list[Any] | None
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    responses: list[str]
    images: list[Reference]
    plain: bool = False
    columns: dict[str, Any] = {}


class Layout(msgspec.Struct, frozen=True):
    prompt_keys: list[str]
    answer_key: str
    require_answer: bool
    """A built-in scorer will read the answer."""
    response_key: str | None = None
    continue_final_message: bool = False
    scores_code: Callable[[str], bool] | None = None
    """It says whether the rows of a `data_source` go to the code scorer, whose ground truth is tests."""
    text_only: bool = False
    """Whether the model takes no images. A column `image` then counts as one of images only where it holds one."""

    def check_columns(self, columns: list[str]) -> None:
        """Refuse a file that lacks a column which each file needs."""
        try:
            if not any(key in self._respelt(columns) for key in self.prompt_keys):
                wanted = " or ".join(map(repr, self.prompt_keys))
                raise ValueError(f"no column {wanted}; {listed(columns)}. Name the prompt's with data.prompt_key")
            self.check_answer_column(columns)
        except ValueError as error:
            if self.response_key is None and (found := layout_of(columns, ())):
                raise ValueError(f"{error}. As it is, the file has {found}") from None
            raise

    def check_answer_column(self, columns: list[str]) -> None:
        found = listed(columns)
        columns = self._respelt(columns)
        needs_answer = self.require_answer or self.answer_key != ANSWER
        instead = {"reward_model", *(testcases.COLUMNS if self.scores_code and self.answer_key == ANSWER else ())}
        if needs_answer and self.answer_key not in columns and instead.isdisjoint(columns):
            raise ValueError(f"no column {self.answer_key!r}; {found}. Name the answer's with data.answer_key")
        if self.response_key is not None and self.response_key not in columns:
            raise ValueError(f"no column {self.response_key!r} (distill.response_key); {found}")

    def lacks_named_answer(self, columns: list[str]) -> bool:
        """Whether the user named the answer's column, and it is not among these."""
        return self.answer_key != ANSWER and self.answer_key.casefold() not in {name.casefold() for name in columns}

    def parse(self, stored: Row, columns: list[str], folder: Path) -> Example:
        """`columns` and `folder` are those of the row's file."""
        check_depth(stored)
        row = self.respelt_row(stored)
        messages, images = self._pop_messages(row, self._pop_images(row, columns, folder))
        return self.example(stored, columns, row, messages, images)

    def respelt_row(self, stored: Row) -> Row:
        """Return a copy with the columns' usual names. One with a video or a sound is refused."""
        row = dict(zip(self._respelt(stored), stored.values(), strict=True))
        for column in ("videos", "audios"):
            if row.get(column) and not is_blank(row[column]) and row[column] != "[]":
                raise ValueError(f"it has {column}, and only text and images are supported")
        for column in ("video", "audio"):
            if isinstance(row.get(column), dict) and row[column].keys() & {"bytes", "path"}:  # the hub's form
                raise ValueError(f"it has {column}, and only text and images are supported")
        return row

    def example(
        self, stored: Row, columns: list[str], row: Row, messages: list[Message], images: list[Reference]
    ) -> Example:
        """Add what the rest says. `row` is what is left of the stored row without its prompt and its images."""
        whole = self.respelt_row(stored)
        responses = [] if self.response_key is None else _responses(whole.get(self.response_key), self.response_key)
        answer = whole.get(self.answer_key)
        answer_was_named = self.answer_key != ANSWER and self.answer_key in whole
        texts = [value for key in self.prompt_keys if isinstance(value := whole.get(key), str | int | float)]
        tools = as_json(as_nested(row.pop("tools", None), "tools", list)) or None
        source = source_name(row.pop("data_source", None))
        extra_info = as_nested(row.pop("extra_info", None), "extra_info", dict)

        truth = as_nested(row.pop("reward_model", None), "reward_model", dict).get("ground_truth")
        has_tests = self.scores_code is not None and self.scores_code(source)
        if truth is None or answer_was_named:
            truth = as_text(answer)
            if has_tests:
                filled = {key: value for key, value in stored.items() if not is_blank(value)}
                truth = testcases.tests_in_row(filled | {self.answer_key: truth}, self.answer_key)
                row = {key: value for key, value in row.items() if key not in testcases.COLUMNS}
            row.pop(self.answer_key, None)
            extra_info = row | extra_info
        if has_tests:
            truth = _for_code_scorer(truth)
        elif self.require_answer:
            truth = _for_built_in_scorers(truth)
        extra_info = {str(key): value for key, value in extra_info.items()}
        plain = len(messages) == 1 and messages[0]["content"] in map(as_text, texts)
        others = self._other_columns(stored, columns, {self.answer_key: truth}, extra_info)
        return Example(messages, tools, source, pack(truth), pack(extra_info), responses, images, plain, others)

    def blank_column(self, example: Example) -> str | None:
        """Describe the column that the run needs and that this row leaves blank, if there is one."""
        if example.ground_truth is None and self.scores_code and self.scores_code(example.data_source):
            return f"tests in {self.answer_key!r} (data.answer_key), in reward_model.ground_truth or in other columns"
        if self.require_answer and example.ground_truth is None:
            return f"answer in {self.answer_key!r} (data.answer_key) or in reward_model.ground_truth"
        if self.response_key is not None and not example.responses:
            return f"response in {self.response_key!r} (distill.response_key)"
        return None

    def _other_columns(self, stored: Row, columns: list[str], answer: Row, extra_info: Row) -> dict[str, Any]:
        """Return, packed, the columns that a function in TRL's form could get from nowhere else. One that the row
        lacks is None, as in a table."""
        kept, others = extra_info | answer, {}
        read = (IMAGES, IMAGE, "data_source", "extra_info", "reward_model", self.response_key, *self.prompt_keys)
        for name, usual in zip(columns, self._respelt(columns), strict=True):
            value = stored.get(name)
            if usual not in read and (kept.get(name) is not value or value is None):
                with suppress(ValueError):  # it cannot travel, and nothing else needs it
                    others[name] = pack(value)
        return others

    def _pop_images(self, row: Row, columns: list[str], folder: Path) -> list[Reference] | None:
        """Return None if there is no column of images. A mark in the text is then only text."""
        named = (*self.prompt_keys, self.answer_key, self.response_key)
        keys = [key for key in (IMAGES, IMAGE) if key not in named and key in map(str.casefold, columns)]
        cell = row.get(IMAGE)
        if IMAGE in keys and (not holds_image(cell, folder) if self.text_only else is_other_text(cell, folder)):
            keys.remove(IMAGE)
        found = [images for key in keys if (images := references(row.pop(key, None), key))]
        if len(found) > 1:
            raise ValueError(f"it has both {IMAGES!r} and {IMAGE!r}: rename the one that the model should not see")
        return next(iter(found), []) if keys else None

    def _pop_messages(self, row: Row, images: list[Reference] | None) -> tuple[list[Message], list[Reference]]:
        key = next((key for key in self.prompt_keys if not is_blank(row.get(key))), self.prompt_keys[0])
        messages, images = as_messages(row.pop(key, None), key, images)
        if ends_with_assistant(messages) and not self.continue_final_message:
            raise ValueError(
                f"the last message of {key!r} is the assistant's. For the model to continue it, set "
                "data.template_options.continue_final_message=true. To train on such a transcript, set algorithm=sft. "
                "To distil on it, move it to a column of its own and name that with distill.response_key. Otherwise "
                "remove it"
            )
        if ends_with_assistant(messages) and (role := messages[-1]["role"]) != "assistant":
            raise ValueError(f"to be continued, the last message of {key!r} needs the role 'assistant', not {role!r}")
        if ends_with_assistant(messages) and not isinstance(messages[-1]["content"], str):
            raise ValueError(f"to be continued, the last message of {key!r} must have no image")
        return messages, images

    def _respelt(self, columns: Collection[str]) -> list[str]:
        """A spreadsheet's `Answer` stands for `answer`, unless that is there too."""
        keys = self._keys()
        absent = {key.casefold(): key for key in keys if key and key not in columns}
        return [column if column in keys else absent.pop(column.casefold(), column) for column in columns]

    def _keys(self) -> tuple[str | None, ...]:
        return IMAGES, IMAGE, *self.prompt_keys, self.answer_key, self.response_key


def layout_of(columns: Collection[str], prompt_keys: Collection[str]) -> str | None:
    """Name the layout that these columns have, and the algorithm that it is for."""
    names = {name.casefold() for name in columns}
    if {CHOSEN, REJECTED} <= names:
        return "the layout of preference pairs, which is for algorithm=dpo"
    if {"prompt", "completion", "label"} <= names:
        return "the layout of unpaired preferences, which no algorithm here takes"
    if {"prompt", "completion"} <= names:
        return "the layout of prompts and completions, which is for algorithm=sft"
    if "messages" in names:
        return "the layout of chat transcripts (messages), which is for algorithm=sft"
    if "conversations" in names:
        return "ShareGPT's layout of transcripts, which is for algorithm=sft"
    if names.intersection(key.casefold() for key in prompt_keys):
        return "the layout of prompts with no responses, which is for reinforcement learning, such as algorithm=grpo"
    if "text" in names and prompt_keys:
        return "the layout of plain texts, in which nothing says where the response begins"
    return None


def listed(columns: list[str]) -> str:
    return f"the columns are {', '.join(f'{column!r:.80}' for column in columns)}"


def source_name(value: Any) -> str:
    check_depth(value)
    return pack(str(as_text(value) or "default").strip())


def _for_built_in_scorers(truth: Any) -> Any:
    """Return text, a number or a list of accepted ones, without blanks, or None if nothing is left."""
    accepted = []
    for item in truth if isinstance(truth, list) else [truth]:
        text = as_text(item)
        if not isinstance(text, str | None):
            raise ValueError(
                f"a built-in scorer needs text, a number or a list of them as the answer, not {truth!r:.80}; "
                "name your own with reward.function"
            )
        if text is not None:
            is_number = isinstance(item, int) or (isinstance(item, float) and math.isfinite(item))
            accepted.append(item if is_number else text)
    if not accepted:
        return None
    return accepted if isinstance(truth, list) else accepted[0]


def _for_code_scorer(truth: Any) -> Any:
    """Return the tests as they are, or None if there are none."""
    try:
        testcases.read_tests(truth)
    except testcases.NoTests:
        return None
    return truth


def _responses(value: Any, column: str) -> list[str]:
    """Return the responses that are not blank."""
    responses = [as_text(item) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(response, str | None) for response in responses):
        raise ValueError(f"{column!r} (distill.response_key) must be text or a list of texts, not {value!r:.80}")
    return [pack(response) for response in responses if response is not None]
