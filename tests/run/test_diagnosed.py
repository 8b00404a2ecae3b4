import tailrace
from tailrace.report.summary import summarise
from tailrace.rundir.directory import RunDirectory


def test_a_real_run_whose_reward_pays_for_length_is_told_so(run, capsys):
    words = ["max_staleness=0", "rollout.group_size=32", "rollout.max_response_tokens=16", "train.steps=12"]
    tailrace.train(*run.words, *words, "train.lr=1e-4", reward=lambda solution_str: len(solution_str.split()) / 16)
    summary = summarise("run", RunDirectory(run.dir))
    finding = summary.findings[0]
    assert (summary.status, finding.kind, finding.view["sort"]) == ("finished", "length", "-tokens")
    printed = capsys.readouterr().out
    assert finding.text in printed and "raise rollout.max_response_tokens" not in printed.lower()
    assert all(line["duplicate_responses"] < 0.1 for line in run.steps())
