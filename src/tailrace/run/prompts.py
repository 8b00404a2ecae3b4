"""Opening the prompts that the settings name."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tailrace.config.settings import Settings
from tailrace.data import PromptSet
from tailrace.data.layout import ANSWER
from tailrace.data.template import Template
from tailrace.data.transcripts import TranscriptSet
from tailrace.data.vision import Vision
from tailrace.errors import InputError
from tailrace.group import Prompt
from tailrace.model.files import stop_tokens
from tailrace.rewards.code_settings import scores_code

log = logging.getLogger(__name__)

Schemas = Sequence[dict[str, Any]]


def open_prompts(
    settings: Settings, folder: Path, tokenizer: Any, tool_schemas: Schemas, *, training: bool
) -> PromptSet:
    data = settings.data
    scored = not settings.supervised or (settings.rewarded and not training)
    may_score_code = scored and any(function in (None, "code") for function in settings.reward.functions)
    opener: Callable[..., PromptSet] = PromptSet
    if settings.supervised:
        opener = partial(
            TranscriptSet,
            stop_tokens=stop_tokens(folder, tokenizer, data.template_options),
            max_response_tokens=settings.rollout.max_response_tokens,
            pairs=settings.algorithm.name == "dpo",
            completion_key=data.completion_key,
            prompts_suffice=not training and settings.validation_generates,
        )
    return opener(
        data.train if training else data.val,
        tokenizer,
        max_tokens=data.max_prompt_tokens,
        prompt_key=data.prompt_key,
        answer_key=data.answer_key if scored else ANSWER,
        # A user's function may well do without a right answer. No built-in can.
        require_answer=scored and settings.scorer_is_built_in,
        response_key=settings.distill.response_key if training else None,
        system_prompt=data.system_prompt,
        template_options=_options(settings, tool_schemas),
        training=training,
        other_paths=data.val if training else data.train,
        vision=Vision(folder, tokenizer, data.processor_options),
        scores_code=partial(scores_code, settings) if may_score_code else None,
    )


def open_template(
    settings: Settings, tokenizer: Any, tool_schemas: Schemas = (), folder: Path | None = None
) -> Template:
    """Without the model's folder, it renders only text."""
    vision = Vision(folder, tokenizer, settings.data.processor_options) if folder else None
    return Template(tokenizer, settings.data.system_prompt, _options(settings, tool_schemas), vision)


def choose_validation_prompts(settings: Settings, rows: PromptSet) -> list[Prompt]:
    """Return the prompts to validate on, and warn of the rows that are left out."""
    chosen = {row: rows.get(row) for row in _validation_rows(settings, rows)}
    prompts = [prompt for prompt in chosen.values() if prompt]
    if not prompts:
        raise InputError(
            "none of the prompts that data.max_val_prompts picks fits data.max_prompt_tokens and has an answer"
        )
    skipped = Counter(rows.why_skipped(row) for row, prompt in chosen.items() if prompt is None)
    total = len(chosen) - skipped["header"]
    limits, blank = "data.max_prompt_tokens", "a blank answer"
    if settings.supervised:
        limits += " or rollout.max_response_tokens"
        blank = "no assistant turn to train on, or a blank answer,"
    if count := skipped["overlong"]:
        log.warning("%d of %d validation prompts exceed %s and are left out", count, total, limits)
    if count := skipped["blank"]:
        log.warning("%d of %d validation prompts have %s and are left out", count, total, blank)
    return prompts


def _validation_rows(settings: Settings, rows: PromptSet) -> list[int]:
    count = min(len(rows), settings.data.max_val_prompts or len(rows))
    return [index * len(rows) // count for index in range(count)]


def _options(settings: Settings, tool_schemas: Schemas) -> dict[str, Any]:
    return {"tools": list(tool_schemas)} | settings.data.template_options
