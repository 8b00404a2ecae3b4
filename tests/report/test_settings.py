import json

from tailrace.config import dump_settings, load_settings, public_settings
from tailrace.report.summary import summarise
from tests.report import logs

WORDS = ["reward.kwargs.api_key=sk-4711", "reward.kwargs.scale=2"]


def test_a_report_hides_a_secret_that_the_logs_hold(tmp_path, report):
    run = logs.write(tmp_path / "run", [logs.line(1)], words=WORDS, cause="401: sk-4711 has expired")
    assert report(run.path).exit_code == 0
    assert "sk-4711" not in (run.path / "report.html").read_text()
    summary = summarise("run", run)
    assert json.loads(summary.settings["reward.kwargs"]) == {"api_key": "<hidden>", "scale": 2}
    assert summary.lanes[0].deaths[0][1] == "401: <reward.kwargs.api_key> has expired"


def test_a_cause_is_withheld_when_no_settings_say_what_is_secret_in_it(tmp_path, report):
    run = logs.write(tmp_path / "run", [logs.line(1)], words=WORDS, cause="401: sk-4711 has expired")
    run.settings_file.write_text("reward: [")
    assert report(run.path).exit_code == 0
    assert "sk-4711" not in (run.path / "report.html").read_text()
    assert summarise("run", run).lanes[0].deaths[0][1].startswith("not shown, since")


def test_someone_who_cannot_read_the_private_settings_gets_the_same_report(tmp_path):
    run = logs.write(tmp_path / "run", [logs.line(1)], words=WORDS)
    (run.path / "settings.json").write_text(json.dumps(public_settings(load_settings(*WORDS))))
    owners = summarise("run", run)
    run.settings_file.unlink()
    run.settings_file.mkdir()  # which nobody can read, unlike a file of mode 0 when the tests run as root
    assert summarise("run", run) == owners
    assert owners.findings and owners.settings


def test_an_edit_of_the_config_that_no_step_was_taken_with_is_not_reported(tmp_path):
    run = logs.write(tmp_path / "run", [logs.line(1)], cause="401: sk-4711 has expired")
    run.write_settings(load_settings(*WORDS, "train.lr=0.25"))
    run.settings_file.write_text(dump_settings(load_settings(*WORDS, "train.lr=0.5")))
    summary = summarise("run", run)
    assert summary.settings["train.lr"] == "0.25"
    assert summary.lanes[0].deaths[0][1] == "401: <reward.kwargs.api_key> has expired"
