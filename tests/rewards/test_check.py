import sys
import threading

import pytest

from tailrace.errors import InputError
from tailrace.rewards import check_reward


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "good.py": "LIMIT = 3\ndef compute_score(solution_str, scale=1): return 1",
        "raises.py": "x = 1\nimport no_such_module",
        "syntax.py": "def f(:",
        "exits.py": "import os; os._exit(4)",
        "hangs.py": "import time; time.sleep(600)",
    }.items():
        (tmp_path / name).write_text(text)


@pytest.mark.parametrize("function", ["good.py", "good.py:compute_score", "good:compute_score", lambda scale: 1])
def test_a_usable_function_passes_and_is_not_imported_here(function):
    check_reward(function, {"scale": 2}, ["anything"])
    assert "good" not in sys.modules


def test_built_ins_pass():
    check_reward(None, {}, ["openai/gsm8k", "default", "aime25"])
    check_reward("boxed", {}, ["anything"])


@pytest.mark.parametrize(
    ("function", "kwargs", "message"),
    [
        ("absent.py:f", {}, "there is no file .*absent.py"),
        ("good.py:compute_scor", {}, "no function 'compute_scor'. Did you mean 'compute_score'"),
        ("good.py:LIMIT", {}, "no function 'LIMIT'"),
        ("absent.module:f", {}, "No module named 'absent'"),
        ("gsm8", {}, "Did you mean 'gsm8k'"),
        ("raises.py", {}, "raises.py failed at line 2: ModuleNotFoundError"),
        ("syntax.py", {}, "SyntaxError.*line 1"),
        ("exits.py", {}, "exited with status 4"),
        ("good.py", {"scael": 2}, "unexpected keyword argument 'scael'"),
        ("good.py", {"solution_str": ""}, "reward.kwargs cannot set solution_str"),
        (lambda completion, answer: 1, {}, "missing a required argument: 'completion'"),
        (lambda lock=threading.Lock(): 1, {}, "cannot be sent to a process"),  # noqa: B008
        (None, {}, "data_source 'mine' has no built-in scorer"),
    ],
)
def test_an_unusable_one_is_refused_by_name(function, kwargs, message, capfd):
    with pytest.raises(InputError, match=f"^reward.function: .*{message}") as raised:
        check_reward(function, kwargs, ["default", "mine"])
    assert "Traceback" not in str(raised.value) + capfd.readouterr().err


def test_importing_has_a_deadline(monkeypatch):
    monkeypatch.setattr("tailrace.usercode.scheduler.LOAD_DEADLINE_S", 0.3)
    with pytest.raises(InputError, match=r"still being imported after 0\.3 s"):
        check_reward("hangs.py", {}, [])
