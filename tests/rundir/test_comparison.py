import json
import statistics

import pytest
from typer.testing import CliRunner

import tailrace
from tailrace.cli import app
from tailrace.observe.uncertainty import standard_error


def evaluation(file, rewards, order=None, truth="1"):
    """`rewards` has a list for each prompt."""
    response = {"text": "", "tokens": 1, "truncated": False, "versions": []}
    lines = [
        {"row": row, "data_source": "a", "prompt": f"ask\x1b {n}", "ground_truth": truth}
        | {"answers": [response | {"reward": reward} for reward in rewards[n]]}
        for row, n in enumerate(order or range(len(rewards)))
    ]
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return file


def test_the_standard_error_is_over_problems():
    values = [0.0, 1.0, 1.0, 0.25, 3.0]
    assert standard_error(values) == pytest.approx(statistics.stdev(values) / 5**0.5)
    assert standard_error(values * 8, list(range(5)) * 8) == pytest.approx(standard_error(values))
    assert standard_error([1.0]) is None and standard_error([0.0, 1.0], "xx") is None


def test_prompts_are_paired_in_whatever_order_they_come(tmp_path):
    first = evaluation(tmp_path / "a", [[1, 1], [0, 0], [0, None], [1, 0], [0, 0]])
    second = evaluation(tmp_path / "b", [[0], [1], [1], [1], [0]], order=[4, 2, 0, 1, 3])
    found, differences = tailrace.compare(first, second), [-1, 1, 1, 0.5, 0]
    assert (found["prompts"], found["better"], found["worse"]) == (5, 3, 1)
    assert (found["first"]["score"], found["second"]["score"], found["difference"]) == pytest.approx((0.3, 0.6, 0.3))
    assert found["stderr"] == pytest.approx(statistics.stdev(differences) / 5**0.5)
    only = [[each["prompt"][-1] for each in found[side]["only_it_solves"]] for side in ("first", "second")]
    assert only == [["0"], ["1", "2"]]
    shown = CliRunner().invoke(app, ["compare", str(first), str(second)]).output
    assert "+0.3000 ± 0.3742" in shown and "Only the second solves 2:\n  row 3: ask\\x1b 1" in shown
    assert json.loads(CliRunner().invoke(app, ["compare", str(first), str(second), "--json"]).output) == found


def test_files_that_cannot_be_paired_are_refused(tmp_path):
    first = evaluation(tmp_path / "a", [[1], [0], [1]])
    (tmp_path / "data").write_text('{"prompt": "ask", "answer": 1}\n')
    for other, message in [
        (evaluation(tmp_path / "fewer", [[1], [0]]), r"different prompts \(3 and 2\).* row 2 of .*/a,"),
        (evaluation(tmp_path / "more", [[1]] * 4), r"row 3 of .*/more,"),
        (evaluation(tmp_path / "repeats", [[1]] * 3, order=[0, 1, 1]), "different prompts"),
        (evaluation(tmp_path / "truths", [[1]] * 3, truth="2"), "different prompts"),
        (evaluation(tmp_path / "unscored", [[None]] * 3), "no scored responses"),
        (tmp_path / "data", "line 1 is not one of an evaluation"),
        (tmp_path / "absent", "No such file"),
    ]:
        with pytest.raises(tailrace.InputError, match=message):
            tailrace.compare(first, other)
