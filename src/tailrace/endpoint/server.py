"""The endpoint as an HTTP server on a thread of its own, and the keys that it accepts."""

import asyncio
import contextlib
import secrets
import socket
import threading

import uvicorn

from tailrace.endpoint.app import Grant, make_app
from tailrace.endpoint.exchange import Session
from tailrace.errors import InputError
from tailrace.system.resources import allow_many_connections

_BACKLOG = 4096
# Longer than clients keep an idle connection (httpx 5 s, Go and Rust 90 s). Whoever closes one first must be the
# client, or its next request may cross our close and fail.
_IDLE_SECONDS = 120


class Endpoint:
    """Listens from the moment that it is made. Any thread may call its methods.

    With `wait_for_key`, requests wait until the first `open`, so a client that knows its key early is not refused.
    """

    def __init__(
        self, model: str, context_tokens: int, host: str = "127.0.0.1", port: int = 0, *, wait_for_key: bool = False
    ) -> None:
        allow_many_connections()
        listener = _listen(host, port)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        self._grants: dict[str, Grant] = {}
        config = uvicorn.Config(
            make_app(model, context_tokens, self._grants),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._accepting = threading.Event()
        if not wait_for_key:
            self._accepting.set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, args=(listener,), name="endpoint", daemon=True)
        self._thread.start()

    def open(self, session: Session, key: str | None = None) -> str:
        """Give access to a session, and return the key to it: a fresh secret unless one is given."""
        if key is None:
            key = f"sk-{secrets.token_hex(24)}"
        if not key or not all("!" <= character <= "~" for character in key):
            raise InputError("an API key must be one or more ASCII characters, with no spaces")
        grant = Grant(session)
        if self._grants.setdefault(key, grant) is not grant:
            raise InputError("that API key is in use already")
        self._accepting.set()
        return key

    def revoke(self, key: str) -> None:
        """Refuse a key from now on, end its pending requests with status 401, and drop all that was kept for it."""
        grant = self._grants.pop(key, None)
        if grant is not None:
            grant.revoked = True
            with contextlib.suppress(RuntimeError):  # the endpoint has closed
                self._loop.call_soon_threadsafe(grant.wake_requests)

    def close(self) -> None:
        """Revoke every key, and stop listening."""
        for key in list(self._grants):
            self.revoke(key)
        self._server.should_exit = True
        self._accepting.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=5)

    def _serve(self, listener: socket.socket) -> None:
        self._accepting.wait()
        with listener, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._server.serve([listener]))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"the endpoint cannot listen on {host}, port {port}: {error}") from None
    # Connections inherit this. Without it a response's body can wait 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
