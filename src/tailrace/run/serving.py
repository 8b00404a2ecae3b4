"""`tailrace serve`: the endpoint without training. One session answers every client, until the process ends."""

import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from tailrace.config.settings import LoraSettings, Settings
from tailrace.endpoint.server import Endpoint
from tailrace.rollout.agent.session import EngineSession, Limits
from tailrace.rollout.loop import EngineLoop, Event
from tailrace.run.chaining import start_evaluation
from tailrace.run.memory import measure_models
from tailrace.run.model_checks import check_policy, fetch_checked, why_agent_has_no_images
from tailrace.run.plan import Plan
from tailrace.run.workers.engines import context_tokens, start_engine
from tailrace.run.workers.memory import with_memory
from tailrace.run.workers.sources import agent_codec, open_chat

_ENGINE = ("rollout", 0)
REMEMBERED_TOKENS = 2_000_000  # some tens of megabytes, or 500 with images


def serve(settings: Settings, port: int, key: str | None, announce: Callable[[str, str], None]) -> None:
    """`announce` gets the address and the key, once calls can be made. With no key given, one is made up."""
    # The clients are agents as far as the engine's sizes go, and adapters come merged.
    agent = settings.agent.model_copy(update={"function": None, "command": "client"})
    settings = settings.model_copy(update={"agent": agent, "lora": LoraSettings()})
    with tempfile.TemporaryDirectory(prefix="tailrace-serve-") as scratch:
        folder, fit = fetch_checked(settings, start_evaluation(settings, Path(scratch)).model)
        check_policy(settings, folder, fit, training=False)
        refusal = why_agent_has_no_images(settings, [(folder, fit)], training=False)
        plan = Plan(settings, folder, fits={settings.model.path: fit}, has_images=not refusal, why_no_images=refusal)
        models = measure_models(settings, [(folder, fit)], images=plan.has_images)
        plan = with_memory(
            replace(plan, models=models, layout={_ENGINE: (0,)}), _ENGINE, partial(print, file=sys.stderr)
        )
        chat = open_chat(plan, settings.rollout.stop)
        # It listens before the model is loaded, so that a port that is taken is reported at once.
        endpoint = Endpoint(settings.model.path, context_tokens(plan), agent.host, port, wait_for_key=True)
        with closing(endpoint):
            engine = start_engine(plan)
            codec = agent_codec(plan, settings.rollout, chat, engine, training=False)
            limits = Limits(held=agent.max_concurrent, remembered_tokens=REMEMBERED_TOKENS)
            session = EngineSession(engine, codec, limits, f"{settings.seed}/serve")
            events: SimpleQueue[Event] = SimpleQueue()
            loop = EngineLoop(engine, events.put, lockstep=False)
            loop.start(session.answer_calls())
            announce(endpoint.url, endpoint.open(session, key))
            while True:
                while not loop.busy or not events.empty():
                    events.get()()
                loop.step()
