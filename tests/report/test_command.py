import http.client
import json
import socket
import subprocess
import sys
import threading

import pytest

from tailrace.report.server import ReportServer
from tailrace.report.summary import open_runs, summarise
from tailrace.rundir.directory import RunDirectory
from tests.report import logs


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return logs.write(tmp_path / "runs/one", [logs.line(1), logs.line(2)], [logs.sample()]).path


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["nowhere"], "nowhere is not a run directory"),
        (["runs"], "Did you mean runs/one?"),
        (["runs/one/metrics.jsonl"], "is not a run directory"),
        (["runs/one", "--output", "nowhere/a.html"], "cannot write nowhere/a.html"),
        (["runs/one", "--port", "8000"], "--port goes with --serve"),
        (["runs/one", "--serve", "--output", "a.html"], "--output without it"),
        (list("abcdefghijk"), "at most 10 runs"),
    ],
)
def test_bad_input_is_refused(folder, report, words, said):
    result = report(*words)
    assert (result.exit_code, said in result.stderr) == (2, True), result.output


def test_a_torn_line_is_left_out_and_a_damaged_one_is_named(folder, report, caplog):
    for name in ("metrics", "ledger", "timeline", "samples/step-000002"):
        with (folder / f"{name}.jsonl").open("a") as file:
            file.write('{"ste')
    assert report(folder).stdout == f"{folder / 'report.html'}\n"
    (folder / "ledger.jsonl").write_text("{\n")
    assert report(folder).exit_code == 0
    assert "ledger.jsonl is damaged, and is left out" in caplog.text


@pytest.mark.parametrize("words", [[], ["--serve"]])
def test_a_later_format_is_refused(folder, report, words):
    (folder / "run.json").write_text('{"format": 2}')
    assert "upgrade Tailrace" in report(folder, *words).stderr


def test_a_setting_of_a_later_release_costs_only_the_diagnosis(folder):
    with (folder / "config.yaml").open("a") as file:
        file.write("novelty: 1\n")
    summary = summarise("one", RunDirectory(folder))
    assert summary.curves["reward/mean"].step == [1, 2]
    assert "config.yaml cannot be read: novelty" in summary.findings[0].text


def test_a_port_in_use_is_named(folder, report):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another with --port" in report(folder, "--serve", "--port", taken.getsockname()[1]).stderr


def test_the_server_gives_only_its_runs_and_only_at_its_address(folder):
    with ReportServer(open_runs([folder]), 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        secret = server.url.split("/")[3]

        def get(path):
            connection = http.client.HTTPConnection(*server.server_address)
            connection.request("GET", path)
            with connection.getresponse() as response:
                return response.status, response.read()

        assert server.server_address[0] == "127.0.0.1"
        assert json.loads(get(f"/{secret}/runs")[1])[0]["step"] == 2
        assert json.loads(get(f"/{secret}/sheets/0/step-000001")[1])["groups"][0]["prompt"] == "say 1"
        wrong = ["sheets/0/../metrics", "sheets/0/..%2Fmetrics", "sheets/1/step-000001", "config.yaml"]
        assert {get(path)[0] for path in ["/", "/runs", "/guess/runs", *(f"/{secret}/{w}" for w in wrong)]} == {404}
        (folder / "run.json").write_text("{\n")
        status, text = get(f"/{secret}/runs")
        assert (status, b"run.json is damaged" in text) == (500, True)
        server.shutdown()


def test_it_needs_no_torch(folder):
    code = "import sys, tailrace.report.server; assert not {'torch', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
