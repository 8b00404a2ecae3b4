"""The rows of several files as one list of prompts, each tokenised when it is asked for."""

import hashlib
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any, Literal

import msgspec

from tailrace.data.files import File
from tailrace.data.layout import ANSWER, Example, Layout, listed, source_name
from tailrace.data.length import far_too_long, most_characters
from tailrace.data.locations import locate
from tailrace.data.template import Template
from tailrace.errors import InputError
from tailrace.group import Prompt

CHECK_ALL_ROWS = 100_000  # up to this many rows are all checked at the start
CHECK_FIRST_ROWS = 1_000  # with more, only this many of each file
FIT_ROWS = 10_000  # the most rows that are tokenised in search of one that fits


class PromptSet:
    """`sources` holds the distinct `data_source` values, and `fingerprint` is a hash of the files' bytes, in order.

    `training` chooses among the splits of a folder. `other_paths` are the rest of the run's data, for validation or for
    training. They are read only to look for a column that was named and that none of `paths` has.
    """

    def __init__(
        self,
        paths: Sequence[str],
        tokenizer: Any,
        *,
        max_tokens: int,
        prompt_key: str | Sequence[str] = "prompt",
        answer_key: str = "answer",
        require_answer: bool = True,
        response_key: str | None = None,
        system_prompt: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        training: bool = True,
        other_paths: Sequence[str] = (),
    ) -> None:
        if not paths:
            raise InputError("no data files are given")
        options = template_options or {}
        prompt_keys = [prompt_key] if isinstance(prompt_key, str) else list(prompt_key)
        continues = bool(options.get("continue_final_message"))
        self._max_tokens = max_tokens
        self._layout = Layout(prompt_keys, answer_key, require_answer, response_key, continues)
        self._template = Template(tokenizer, system_prompt, options)
        entries = [self._read(path, training) for path in paths]
        self._files = [file for files in entries for file in files]
        self._starts = [0, *accumulate(len(file.rows) for file in self._files)]
        self._check_columns(", ".join(paths), other_paths, training)
        first = 0
        for path, files in zip(paths, entries, strict=True):
            rows = range(first, first + sum(len(file.rows) for file in files))
            self._check_entry(path, files, rows)
            first = rows.stop
        self._check_one_fits(", ".join(paths))
        self.sources = {source for file in self._files for source in _sources(file)}
        self.fingerprint = hashlib.sha256(b"".join(file.digest for file in self._files)).hexdigest()

    def __len__(self) -> int:
        return self._starts[-1]

    def get(self, row: int) -> Prompt | None:
        """Return the prompt of a row, or None for a row that is skipped."""
        example = self._example(row)
        if example is None or self._layout.blank_column(example):
            return None
        tokens = self._tokens(row, example)
        if tokens is None or len(tokens) > self._max_tokens:
            return None
        asked = [message for message in example.messages if message["role"] == "user"] or example.messages
        return Prompt(row, tokens, asked[-1]["content"], **msgspec.structs.asdict(example))

    def why_skipped(self, row: int) -> Literal["header", "blank", "overlong"]:
        """Say why `get` gave None for this row."""
        example = self._example(row)
        if example is None:
            return "header"
        return "blank" if self._layout.blank_column(example) else "overlong"

    def _read(self, path: str, training: bool) -> list[File]:
        """An empty shard is left out."""
        files = [File(name, local, self._layout.answer_key) for name, local in locate(path, training=training)]
        if not any(file.rows for file in files):
            raise InputError(f"{path}: {'the file has' if len(files) == 1 else 'the files have'} no rows")
        return [file for file in files if file.rows]

    def _example(self, row: int) -> Example | None:
        with self._naming(row) as (file, index):
            stored = file.rows[index]
            return None if stored is None else self._layout.parse(stored)

    def _tokens(self, row: int, example: Example) -> list[int] | None:
        """Return None for a prompt that is far too long to be worth tokenising."""
        # Rendering would copy it several times. Many templates trim a message.
        if sum(len(message["content"].strip()) for message in example.messages) > most_characters(self._max_tokens):
            return None
        with self._naming(row):
            text = self._template.prompt_text(example.messages, example.tools)
            if far_too_long(text, self._max_tokens, self._template.encode):
                return None
            return self._template.prompt_tokens(text)

    @contextmanager
    def _naming(self, row: int) -> Iterator[tuple[File, int]]:
        """Give a row's file and its index there, and turn a ValueError into a refusal that names them."""
        if not 0 <= row < len(self):
            raise IndexError(f"row {row} of {len(self)}")
        number = bisect_right(self._starts, row) - 1
        file, index = self._files[number], row - self._starts[number]
        try:
            yield file, index
        except ValueError as error:
            raise InputError(f"{file.name}: {file.rows.place(index)}: {error}") from error

    def _check_columns(self, names: str, other_paths: Sequence[str], training: bool) -> None:
        for file in self._files:
            try:
                self._layout.check_columns(file.rows.columns)
            except ValueError as error:
                raise InputError(f"{file.name}: {error}") from error
        columns = list(dict.fromkeys(column for file in self._files for column in file.rows.columns))
        elsewhere: list[str] = []
        for path in other_paths:
            if self._layout.lacks_named_answer(columns + elsewhere):
                with suppress(InputError):  # If the run needs that file, it is refused in its own turn.
                    elsewhere += [column for file in self._read(path, not training) for column in file.rows.columns]
        if self._layout.lacks_named_answer(columns + elsewhere):
            key = self._layout.answer_key
            raise InputError(f"{names}: no column {key!r}, which data.answer_key names; {listed(columns)}")

    def _check_entry(self, path: str, files: list[File], rows: range) -> None:
        if len(self) <= CHECK_ALL_ROWS:
            self._check_answers(path, self._checked(rows), "rows")
            return
        start = rows.start
        for file in files:
            for _ in self._checked(range(start, start + min(len(file.rows), CHECK_FIRST_ROWS))):
                pass
            start += len(file.rows)
        self._check_answers(path, self._sampled(rows), "sampled rows")

    def _checked(self, rows: range) -> Iterator[tuple[int, Example]]:
        # A template refuses a conversation for its roles or its tools, so one of each shape is enough to try.
        shapes = set()
        for row in rows:
            if example := self._example(row):
                shape = (bool(example.tools), *(message["role"] for message in example.messages))
                if shape not in shapes and self._tokens(row, example):
                    shapes.add(shape)
                yield row, example

    def _sampled(self, rows: range) -> Iterator[tuple[int, Example]]:
        for row in sorted(random.Random(0).sample(rows, min(len(rows), CHECK_FIRST_ROWS))):
            with suppress(InputError):  # The run stops at that row, if it gets there.
                if example := self._example(row):
                    yield row, example

    def _check_answers(self, path: str, examples: Iterator[tuple[int, Example]], unit: str) -> None:
        """Refuse data in which most rows would be skipped as blank, or whose named answers are all blank."""
        blanks: Counter[str] = Counter()
        count, answered, first_blank = 0, False, None
        for row, example in examples:
            count += 1
            answered = answered or example.ground_truth is not None
            if column := self._layout.blank_column(example):
                blanks[column] += 1
                first_blank = row if first_blank is None else first_blank
        if first_blank is not None and 2 * blanks.total() > count:
            with self._naming(first_blank):
                raise ValueError(
                    f"no {next(iter(blanks))}. Such rows are skipped, but {blanks.total():,} of {count:,} {unit} "
                    f"of {path} are blank"
                )
        if not answered and self._layout.answer_key != ANSWER:
            raise InputError(f"{path}: the column {self._layout.answer_key!r} (data.answer_key) is blank in all {unit}")

    def _check_one_fits(self, names: str) -> None:
        count = min(len(self), FIT_ROWS)
        lengths = []
        for sample in range(count):
            example = self._example(row := sample * len(self) // count)
            if example and not self._layout.blank_column(example) and (tokens := self._tokens(row, example)):
                if len(tokens) <= self._max_tokens:
                    return
                lengths.append(len(tokens))
        tried = "" if count == len(self) else f" of {count:,} evenly spaced rows"
        shortest = f"; the shortest{tried} has {min(lengths)} tokens" if lengths else ""
        raise InputError(f"{names}: no prompt fits in data.max_prompt_tokens={self._max_tokens}{shortest}")


def _sources(file: File) -> set[str]:
    try:
        values = file.rows.distinct("data_source")
        # Most values are equal strings, which need only be looked at once.
        texts = {value for value in values if isinstance(value, str | None)}
        return set(map(source_name, [*texts, *(value for value in values if not isinstance(value, str | None))]))
    except ValueError as error:
        raise InputError(f"{file.name}: data_source: {error}") from error
