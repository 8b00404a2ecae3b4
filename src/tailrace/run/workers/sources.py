"""Choosing the source of groups that the settings ask for, and joining it to an engine."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tailrace.config.settings import EvalSettings, RolloutSettings
from tailrace.engine.interface import Request, RolloutEngine
from tailrace.engine.sampler import Sampling
from tailrace.model.files import load_tokenizer, stop_tokens
from tailrace.rollout.agent.codec import Codec
from tailrace.rollout.chat import Chat
from tailrace.rollout.driver import Driver
from tailrace.rollout.environment import EnvironmentSource
from tailrace.rollout.images import WithPromptImages
from tailrace.rollout.loop import Event
from tailrace.rollout.single import SingleTurnSource
from tailrace.rollout.source import Source
from tailrace.run.plan import Plan
from tailrace.run.prompts import open_template
from tailrace.run.workers.engines import context_tokens, model_of, start_engine
from tailrace.system.resources import release_freed_memory


def open_chat(plan: Plan, stop_strings: Sequence[str]) -> Chat:
    tokenizer = load_tokenizer(plan.model_folder)
    stops = stop_tokens(plan.model_folder, tokenizer, plan.settings.data.template_options)
    template = open_template(plan.settings, tokenizer, plan.tool_schemas, plan.model_folder)
    return Chat(tokenizer, template, stops, stop_strings)


def start_driver(
    plan: Plan, how: RolloutSettings | EvalSettings, chat: Chat, post: Callable[[Event], None]
) -> Driver[Any]:
    settings, training = plan.settings, isinstance(how, RolloutSettings)
    engine = start_engine(plan)
    request = _usual_request(plan, how, chat, training)
    with_greedy = training and settings.has_greedy_baseline
    source: Source
    if settings.agent.given:
        from tailrace.rollout.agent.source import AgentSource  # which needs the agents extra

        codec = agent_codec(plan, how, chat, engine, training=training)
        source = AgentSource(engine, codec, how.group_size, settings)
    elif settings.multi_turn:
        source = EnvironmentSource(request, how.group_size, chat, settings, with_greedy=with_greedy)
    else:
        source = SingleTurnSource(request, how.group_size, with_greedy)
    if not settings.agent.given and (model := model_of(engine)) and model.encoder:
        source = WithPromptImages(source, model.encoder)
    release_freed_memory()
    gc.freeze()  # a full collection over all that transformers has made would stop decoding for half a second
    return Driver(engine, source, post, lockstep=settings.max_staleness == 0)


def agent_codec(
    plan: Plan, how: RolloutSettings | EvalSettings, chat: Chat, engine: RolloutEngine, *, training: bool
) -> Codec:
    request, ignore_sampling = _usual_request(plan, how, chat, training), plan.settings.agent.ignore_sampling
    encoder = model.encoder if (model := model_of(engine)) else None
    return Codec(chat, request, context_tokens(plan), training, ignore_sampling, encoder, plan.why_no_images)


def _usual_request(plan: Plan, how: RolloutSettings | EvalSettings, chat: Chat, training: bool) -> Request:
    """Return what every request has in common: all but its tokens and its seed."""
    settings, sampling = plan.settings, Sampling(how.temperature, how.top_k, how.top_p)
    if training:
        sampling = replace(sampling, record_mask=settings.replays_masks, record_top_k=settings.centering_top_k)
    return Request(
        [],
        settings.rollout.max_response_tokens,
        sampling,
        stop_tokens=chat.stop_tokens,
        stop_strings=chat.stop_strings,
    )
