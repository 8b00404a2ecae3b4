"""Getting one call through to an OpenAI-compatible endpoint, and telling a busy one from one that is down."""

import asyncio
import contextlib
import email.utils
import itertools
import logging
import math
import os
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import httpx2

from tailrace.config.settings import JudgeSettings
from tailrace.errors import InputError, RunError
from tailrace.rewards.messages import Message

log = logging.getLogger(__name__)

FIRST_WAIT_S, LONGEST_WAIT_S = 0.25, 8.0
LONGEST_RETRY_AFTER_S = 3600.0
BUSY_PATIENCE = 5  # a judge that answers 429 is alive, and gets this many times reward.judge.patience_s
_STRIKES = {"busy": 0, "error": 1, "timeout": 3}
_MOST_STRIKES = 5
_LEAST_TRIES = 3
_ARE_YOU_UP = [{"role": "user", "content": "Say OK."}]


@dataclass
class Refused(Exception):
    """The judge is up, and has no reply to this one request."""

    problem: Literal["timeout", "error"]
    cause: str


@dataclass
class _TryAgain(Exception):
    kind: Literal["busy", "timeout", "error"]
    cause: str
    after_s: float = 0.0


def api_key(settings: JudgeSettings) -> str:
    """Return the key, which is empty if the judge needs none."""
    if not (variable := settings.api_key_env):
        return ""
    key = os.environ.get(variable, "").strip()
    if not key and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable):  # it may be the key itself, so it is not shown
        raise InputError("reward.judge.api_key_env is the name of an environment variable, and none has that name")
    if not key:
        raise InputError(f"reward.judge.api_key_env: the environment variable {variable} is not set")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"reward.judge.api_key_env: {variable} has a character that cannot be sent in a header")
    return key


def address(settings: JudgeSettings) -> httpx2.URL:
    with contextlib.suppress(httpx2.InvalidURL):
        url = httpx2.URL(settings.base_url or "")
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
    raise InputError("reward.judge.base_url must be an address such as http://localhost:8000/v1")


class Endpoint:
    """Use it from one event loop. It calls `on_wait` every second of a wait that the judge has caused."""

    def __init__(
        self, settings: JudgeSettings, timeout_s: float, on_wait: Callable[[], None], scrub: Callable[[str], str]
    ) -> None:
        self._settings, self._timeout_s, self._on_wait, self._scrub = settings, timeout_s, on_wait, scrub
        self._url, self._key = address(settings), api_key(settings)
        self._name = f"reward.judge at {self._url.scheme}://{self._url.netloc.decode()}"
        self._client = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            follow_redirects=False,
            timeout=None,  # its limits are for each read, and ours is for the whole call
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64),
            trust_env=self._url.host not in ("localhost", "127.0.0.1", "::1"),  # no proxy can reach these
        )
        self._failing_since: dict[bool, float] = {}  # by whether it is only busy
        self._warned = False

    async def close(self) -> None:
        await self._client.aclose()

    async def ask(self, messages: list[Message]) -> str:
        """Return the judge's reply. Raises `Refused` if this request gets none, and `RunError` if no request can."""
        strikes, seen_up = 0, False
        for tries in itertools.count(1):
            try:
                return await self._post(messages)
            except _TryAgain as failure:
                strikes += _STRIKES[failure.kind]
                if failure.kind != "busy" and strikes >= _MOST_STRIKES:
                    if seen_up:
                        raise Refused(failure.kind, f"{failure.cause}, in {tries} tries") from None
                    seen_up = await self._is_up()
                if not seen_up or failure.kind == "busy":
                    self._check_patience(failure, tries)
                backoff_s = min(LONGEST_WAIT_S, FIRST_WAIT_S * 2 ** min(tries - 1, 10))
                await self._wait(failure.after_s + backoff_s * random.uniform(0.5, 1))
        raise AssertionError

    async def _is_up(self) -> bool:
        """One request may fail every time, and that must not stop the run."""
        try:
            with contextlib.suppress(Refused):
                await self._post(_ARE_YOU_UP)
        except _TryAgain:
            return False
        return True

    def _check_patience(self, failure: _TryAgain, tries: int) -> None:
        if busy := failure.kind == "busy":
            self._failing_since.pop(False, None)
        failing_s = time.monotonic() - self._failing_since.setdefault(busy, time.monotonic())
        patience_s = self._settings.patience_s * (BUSY_PATIENCE if busy else 1)
        if failing_s > patience_s and tries >= _LEAST_TRIES:
            raise RunError(
                f"{self._name} is down, and has given no reply for {failing_s:.0f} s (reward.judge.patience_s): "
                f"{failure.cause}"
            )
        if failure.after_s > LONGEST_RETRY_AFTER_S:
            raise RunError(f"{self._name} asks for a wait of {failure.after_s:.0f} s: {failure.cause}")
        if not busy and not self._warned:
            self._warned = True
            log.warning("%s failed, and is tried again (not shown again): %s", self._name, failure.cause)

    async def _wait(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left_s := until - time.monotonic()) > 0:
            self._on_wait()
            await asyncio.sleep(min(1.0, left_s))

    async def _post(self, messages: list[Message]) -> str:
        body = self._settings.options | {"model": self._settings.model, "messages": messages}
        try:
            async with asyncio.timeout(self._timeout_s):
                response = await self._client.post(self._url, json=body)
        except TimeoutError:
            raise _TryAgain("timeout", f"no reply within reward.timeout_s ({self._timeout_s:g} s)") from None
        except (httpx2.HTTPError, OSError) as error:
            raise _TryAgain("error", self._scrub(self._without_key(f"{type(error).__name__}: {error}"))) from None
        if not response.is_success:
            raise self._failure(response)
        try:
            content = response.json()["choices"][0]["message"].get("content")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _TryAgain("error", f"its reply is no chat completion: {self._quoted(response)}") from None
        self._failing_since.clear()
        if isinstance(content, list):
            content = "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
        return self._without_key(content) if isinstance(content, str) else ""

    def _failure(self, response: httpx2.Response) -> Exception:
        status = response.status_code
        cause = f"HTTP {status} {self._quoted(response)}"
        if status == 429 and "insufficient_quota" not in response.text:
            return _TryAgain("busy", cause, retry_after_s(response.headers.get("retry-after", "")))
        if status >= 500 or status in (408, 409):
            return _TryAgain("error", cause, retry_after_s(response.headers.get("retry-after", "")))
        if status in (400, 413, 422):  # too long for the judge, say
            self._failing_since.clear()
            return Refused("error", cause)
        if status < 400:
            return RunError(f"{self._name} redirects (HTTP {status}), which is not followed: give the final base_url")
        return RunError(f"{self._name} refuses the call: {cause}")

    def _quoted(self, response: httpx2.Response) -> str:
        return repr(self._scrub(self._without_key(response.text))[:300])

    def _without_key(self, text: str) -> str:
        """A local server takes any key, and a short one would turn up in verdicts by chance."""
        return text.replace(self._key, f"<{self._settings.api_key_env}>") if len(self._key) >= 8 else text


def retry_after_s(header: str) -> float:
    """Read a Retry-After header, which is seconds or a date. One that is neither asks for no wait."""
    with contextlib.suppress(ValueError):
        return max(0.0, float(header)) if math.isfinite(float(header)) else 0.0
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(header):
            return max(0.0, email.utils.mktime_tz(date) - time.time())
    return 0.0
