"""The live page. It only reads, on loopback, and under a path that other users of the machine cannot guess."""

import contextlib
import secrets
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl

import msgspec
from plotly.offline import get_plotlyjs

from tailrace.errors import InputError
from tailrace.report.files import SPLITS
from tailrace.report.html import served_page
from tailrace.report.index import Index
from tailrace.report.overview import LiveOverview
from tailrace.report.search import Query, search
from tailrace.rundir.directory import RunDirectory

_PATIENCE_S = 0.5  # After this a search answers from what has been read so far, and says so.


class Reply(NamedTuple):
    status: HTTPStatus
    kind: str
    body: bytes
    caching: str = "no-store"


class ReportServer(ThreadingHTTPServer):
    def __init__(self, runs: dict[str, RunDirectory], port: int) -> None:
        self._names, self._secret = list(runs), secrets.token_urlsafe(16)
        self._overview = LiveOverview(runs)
        self._indexes = {
            (str(place), split): Index(run.samples, split)
            for place, run in enumerate(runs.values())
            for split in SPLITS
        }
        for run in runs.values():
            run.about()  # refuses a later format now, and not in the browser
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None
        self.url = f"http://127.0.0.1:{self.server_port}/{self._secret}/"

    def serve_forever(self, poll_interval: float = 0.5) -> None:
        stopping = threading.Event()
        reader = threading.Thread(target=self._read_ahead, args=(stopping,), name="report reader")
        reader.start()
        try:
            super().serve_forever(poll_interval)
        finally:
            stopping.set()
            reader.join()

    def _read_ahead(self, stopping: threading.Event) -> None:
        """Read the logs while the user opens the page. If that fails, the page's own request reports why."""
        with contextlib.suppress(InputError, OSError):
            self._overview.encoded()
            for index in self._indexes.values():
                while not stopping.is_set() and not index.update(patience_s=1.0).complete:
                    pass

    def reply(self, target: str) -> Reply:
        path, _, query = target.partition("?")
        secret, *route = path.removeprefix("/").split("/")
        parameters = dict(parse_qsl(query))
        match route if secrets.compare_digest(secret.encode(), self._secret.encode()) else None:
            case [""]:
                return Reply(HTTPStatus.OK, "text/html", served_page(self._names, *self._overview.encoded()))
            case ["plotly.js"]:
                return Reply(HTTPStatus.OK, "text/javascript", get_plotlyjs().encode(), "private, max-age=86400")
            case ["overview"]:
                overview, tag = self._overview.encoded()
                return _json({"tag": tag, "overview": None if parameters.get("known") == tag else overview})
            case ["responses", run] if (run, "train") in self._indexes:
                return self._responses(run, parameters)
        return Reply(HTTPStatus.NOT_FOUND, "text/plain", b"Open the whole address that tailrace report printed.")

    def _responses(self, run: str, parameters: dict[str, str]) -> Reply:
        try:
            query = Query.of(parameters)
        except InputError as error:
            return Reply(HTTPStatus.BAD_REQUEST, "text/plain", str(error).encode())
        index = self._indexes[run, query.split]
        return _json(search(index.folder, index.update(_PATIENCE_S), query))


def _json(content: object) -> Reply:
    return Reply(HTTPStatus.OK, "application/json", msgspec.json.encode(content))


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer
    timeout = 60

    def do_GET(self) -> None:
        try:
            reply = self.server.reply(self.path)
        except (InputError, OSError) as error:
            reply = Reply(HTTPStatus.INTERNAL_SERVER_ERROR, "text/plain", str(error).encode())
        with contextlib.suppress(ConnectionError):  # the tab was closed
            self.send_response(reply.status)
            self.send_header("Content-Type", f"{reply.kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(reply.body)))
            self.send_header("Cache-Control", reply.caching)
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(reply.body)

    def log_message(self, format: str, *args: object) -> None:
        """An open page asks every few seconds."""
