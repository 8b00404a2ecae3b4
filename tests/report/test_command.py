import http.client
import json
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tailrace.report.summary import summarise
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


def test_a_comparison_gets_a_file_of_its_own(folder, report):
    others = [logs.write(folder.parents[1] / name, [logs.line(1)]).path for name in ("runs/two", "elsewhere/two")]
    own = Path(report(folder).stdout.strip()).read_bytes()
    files = [Path(report(folder, *more).stdout.strip()) for more in (others[:1], others[1:], others)]
    assert files[0] == folder / "report-vs-two.html" and len(set(files)) == 3
    assert (folder / "report.html").read_bytes() == own


def get(server, path):
    with closing(http.client.HTTPConnection(*server.server_address)) as connection:
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status, response.read()


def responses(server, query=""):
    while not (found := json.loads(get(server, f"{urlsplit(server.url).path}responses/0?{query}")[1]))["complete"]:
        pass
    return found


def test_the_server_gives_only_its_runs_and_only_at_its_address(folder, serve):
    server = serve(folder)
    home = urlsplit(server.url).path
    assert server.server_address[0] == "127.0.0.1"
    news = json.loads(get(server, f"{home}overview")[1])
    assert news["overview"]["runs"][0]["step"] == 2
    assert json.loads(get(server, f"{home}overview?known={news['tag']}")[1])["overview"] is None
    assert responses(server)["hits"][0]["prompt"] == "say 1"
    wrong = [home + rest for rest in ("responses/0/../metrics", "responses/..%2F", "responses/1", "config.yaml")]
    assert {get(server, path)[0] for path in ["/", "/overview", "/guess/responses/0", *wrong]} == {404}
    assert get(server, f"{home}responses/0?split=..")[0] == 400
    (folder / "run.json").write_text("{\n")
    status, text = get(server, f"{home}overview")
    assert (status, b"run.json is damaged" in text) == (500, True)


def test_a_run_of_the_first_release_is_served_and_nothing_is_written_to_it(tmp_path, serve):
    folder = shutil.copytree(Path(__file__).parents[1] / "released/0.1.0/finished", tmp_path / "run")
    before = {path: path.stat().st_ctime_ns for path in (folder, *folder.rglob("*"))}
    server = serve(folder)
    assert get(server, urlsplit(server.url).path)[0] == 200
    assert responses(server, "sort=-extras.acc&steps=1")["hits"][0]["responses"][0]["reward"] == 0.951
    assert responses(server, "split=val&find=RED")["total"] == 1
    assert {path: path.stat().st_ctime_ns for path in (folder, *folder.rglob("*"))} == before


def test_it_needs_no_torch(folder):
    code = "import sys, tailrace.report.server; assert not {'torch', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
