"""The live page. It only reads, on loopback, and under a path that other users of the machine cannot guess."""

import contextlib
import secrets
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec

from tailrace.errors import InputError
from tailrace.report.html import render
from tailrace.report.responses import read_sheet, sheet_names
from tailrace.report.summary import summarise
from tailrace.rundir.directory import RunDirectory

Reply = tuple[HTTPStatus, str, bytes]


class ReportServer(ThreadingHTTPServer):
    def __init__(self, runs: dict[str, RunDirectory], port: int) -> None:
        self._runs, self._secret = runs, secrets.token_urlsafe(16)
        self._folders = {str(index): run.samples for index, run in enumerate(runs.values())}
        for run in runs.values():
            run.about()  # refuses a later format now, and not in the browser
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None
        self.url = f"http://127.0.0.1:{self.server_port}/{self._secret}/"

    def reply(self, path: str) -> Reply:
        secret, *route = path.partition("?")[0].removeprefix("/").split("/")
        match route if secrets.compare_digest(secret.encode(), self._secret.encode()) else None:
            case [""]:
                return HTTPStatus.OK, "text/html", render(self._runs, live=True)
            case ["runs"]:
                return _json([summarise(name, run) for name, run in self._runs.items()])
            case ["sheets", run, name] if run in self._folders and name in sheet_names(self._folders[run]):
                return _json(read_sheet(self._folders[run], name))
        return HTTPStatus.NOT_FOUND, "text/plain", b"Open the whole address that tailrace report printed."


def _json(content: object) -> Reply:
    return HTTPStatus.OK, "application/json", msgspec.json.encode(content)


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer
    timeout = 60

    def do_GET(self) -> None:
        try:
            status, kind, body = self.server.reply(self.path)
        except (InputError, OSError) as error:
            status, kind, body = HTTPStatus.INTERNAL_SERVER_ERROR, "text/plain", str(error).encode()
        with contextlib.suppress(ConnectionError):  # the tab was closed
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """An open page asks every few seconds."""
