import signal
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tailrace.cli import app
from tailrace.report.server import ReportServer
from tailrace.report.summary import open_runs
from tests import browser
from tests.run.conftest import launcher, run  # noqa: F401


@pytest.fixture
def report():
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda *words: CliRunner().invoke(app, ["report", *map(str, words)])
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def serve():
    """serve(*run directories) -> a server on loopback, which lasts until the test ends."""
    with ExitStack() as stack:

        def serve(*folders):
            server = stack.enter_context(ReportServer(open_runs(folders), 0))
            thread = threading.Thread(target=server.serve_forever, args=(0.02,))
            thread.start()
            stack.callback(thread.join)
            stack.callback(server.shutdown)
            return server

        yield serve


@pytest.fixture(scope="module")
def chromium(need, request):
    need("playwright")
    if not browser.PROGRAM:
        (pytest.fail if request.config.getoption("--all-backends") else pytest.skip)("chromium is not installed")
    with browser.chromium() as opened:
        yield opened


@pytest.fixture
def page(chromium):
    """Tall, so that every chart is in view. No script may fail, and the page's policy may have nothing to refuse."""
    page, errors = chromium.new_page(viewport={"width": 1440, "height": 3600}), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda said: errors.extend([said.text] * (said.type == "error" and "net::" not in said.text)))
    yield page
    page.close()
    assert not errors


@pytest.fixture
def show(page, report):
    def show(*words):
        result = report(*words)
        assert result.exit_code == 0, result.output
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(url := Path(result.stdout.strip()).as_uri())
        page.wait_for_function(browser.DRAWN)
        assert asked == [url]

    return show
