import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tailrace.rewards import boxed, default, math_dapo, numeric
from tailrace.rewards.algebra import checker


def box(answer):
    return rf"So the result is $\boxed{{{answer}}}$."


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("1+x", "x+1"),
        ("(t-3)(t+3)", "t^2 - 9"),
        (r"\{7, 2, 5\}", r"\{2,5,7\}"),
        (r"4 \text{ or } -9", "-9, 4"),
        (r"x = 4 \text{ or } x = -9", "-9, 4"),
        (r"\sqrt{50}", r"5\sqrt{2}"),
        (r"\frac{1}{\sqrt7}", r"\dfrac{\sqrt{7}}{7}"),
        (r"\sqrt{3+2\sqrt2}", r"1+\sqrt2"),
        ("5√2", r"\sqrt{50}"),
        ("sqrt(50)", r"5\sqrt{2}"),
        (r"r^2\,\pi", r"\pi r^2"),
        ("0.25π", r"\frac{\pi}{4}"),
        (r"\sqrt{12}\,\text{cm}^2", r"2\sqrt3"),
        (r"\mathbf{\frac{3}{8}}", "0.375"),
        (r"0.1\overline{6}", r"\frac16"),
        ("2^{10}", "1024"),
        ("1024", "2^{10}"),
        (r"3.2 \times 10^{-7}", "0.00000032"),
        (r"\frac{1}{2^{99}}", "2^{-99}"),
        (r"2\frac{3}{4}", "2.75"),
        ("5!", "120"),
        ("4i + 3", "3+4i"),
        ("(0.5, 200)", r"\left(\frac12,200\right)"),
        (r"(3,\infty) \cup (-\infty,1]", r"(-\infty, 1] \cup (3, \infty)"),
        (r"[2, 9)", r"2 \le x < 9"),
        ("6 > y", "y < 6"),
        ("y = 3 - 2x", "2x + y - 3 = 0"),
        ("3 + 2x", "y = 2x + 3"),
        ("f(3) = 8", "8"),
        ("a^2 + b^2 = 25", "25"),
        (r"2 + \sqrt3, 2 - \sqrt3", r"2 \pm \sqrt{3}"),
        (r"\begin{bmatrix} 0.5 \\ 2 \end{bmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
        (r"37.5\%", "3/8"),
        (r"18 \text{ eggs}", "18"),
        ("18 eggs a day", "18"),
        (r"60 \text{ km/h}", "60"),
        ("7 centimetres", r"7\text{ cm}"),
        (r"12\,500", "12500"),
        (r"\textbf{(D) } 14", "14"),
        (r"\textbf{(D) } 14", "D"),
        (r"\text{odd}", "Odd"),
    ],
)
def test_the_same_answer_in_another_form_is_right(answer, truth):
    assert (boxed(box(answer), truth), default(box(answer), truth), math_dapo(box(answer), truth)["acc"]) == (1, 1, 1)


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("0", "5x - 7y + 11z + 4 = 0"),
        ("6", "x + y = 6"),
        ("4", "x^2 = 4"),
        ("5x - 7y + 11z + 4 = 0", "0"),
        ("x^2 + 5 = 0", "x^2 + 1 = 0"),
        ("1 = 2", "x^2 + 1 = 0"),
        ("x = x", "x^2 + 1 = 0"),
        ("x^2 < -1", "x^2 > -1"),
        ("1/2^99", "1/2^98"),
        ("2^{-9999}", "2^{-9998}"),
        ("2^{-9999}", "0"),
        (r"\frac{x}{2^{99}}", r"\frac{x}{2^{98}}"),
        ("(1, 2^{-99})", "(1, 2^{-98})"),
        (r"\sqrt2 \cdot 10^{-40}", r"\sqrt3 \cdot 10^{-40}"),
        (r"\sqrt{10^{80}+1}", "10^{40}"),
        (r"\sqrt{(1+\sqrt2)^2-3-2\sqrt2}", "7"),
        ("(1, 0.0000001)", "(1, 0.0000002)"),
        ("1.41421356237", r"\sqrt2"),
        (r"\infty", "7"),
        (r"-\infty", r"\infty"),
        (r"\frac{1}{0}", r"\frac{2}{0}"),
        ("(2, 1)", "(1, 2)"),
        ("(2, 1, 5)", "(1, 2, 5)"),
        ("[1, 2)", "[1, 2]"),
        ("4, 5", "5"),
        (r"4 \text{ or } 5", "5"),
        ("1, 200", "1200"),
        ("2m", "2"),
        ("5 million", "5"),
        ("5 km", "5 cm"),
        (r"5 \text{ a.m.}", r"5 \text{ p.m.}"),
        ("R - r", "0"),
        ("silent", "listen"),
        ("2:30", "1:15"),
        ("2024-05-01", "2024-01-05"),
        ("101_2", "101_3"),
        ("101", "101_2"),
        ("(A) or (B)", "A"),
        ("x + 1 )( 7", "x+1"),
        ("4", "4 July"),
        (r"1, 2, 3, \ldots", "1, 2, 3"),
        ("y' + 1", "y + 1"),
    ],
)
def test_another_answer_is_wrong(answer, truth):
    assert (boxed(box(answer), truth), default(box(answer), truth), math_dapo(box(answer), truth)["acc"]) == (0, 0, 0)


@pytest.mark.parametrize(
    ("response", "truth", "score"),
    [
        ("1+x", "x+1", 1),
        (r"Since $x > 0$, this is \(1 + x\).", "x+1", 1),
        ("**Final answer:**\n\\[\n1 + x\n\\]\nThis holds for $x > 0$.", "x+1", 1),
        ("The answer is **Paris**.", "Paris", 1),
        ("The answer is Paris. No, it is Lyon.", "Paris", 0),
        (r"The roots are \(\boxed{-1}\) and \(\boxed{6}\).", "6, -1", 1),
        (r"It is not $\boxed{-1}$, but rather $\boxed{6}$.", "6, -1", 0),
        (r"The side is $3\sqrt{2}$.", "2", 0),
        (r"The side is $3\sqrt{2}$.", r"\sqrt{18}", 1),
        (r"The area is $2\pi$.", "2", 0),
        ("Answer: Paris\nI hope this answer is useful.", "Paris", 1),
        ("Answer: $x+1$ or 7", "x+1", 0),
        ("<answer>It is 18.</answer> That took 3 steps.", "18", 1),
        pytest.param(box("7+" * 3000 + "7"), "7", 0, id="a box too long to read"),
        ("The area is 18 cm^2.", "18", 1),
        ("It takes 1 1/2 cups.", "1.5", 1),
        ("**Answer:** 18 eggs\n\nThat took 3 steps.", "18", 1),
    ],
)
def test_answers_as_chat_models_write_them(response, truth, score):
    assert default(response, truth) == score


def test_copying_the_sum_from_the_question_is_not_a_number():
    for answer in (r"17 \times 23", "17*23", "400 - 9"):
        assert (numeric(box(answer), 391), default(box(answer), 391)) == (0, 0)
    assert numeric(box(r"17 \times 23 = 391"), 391) == 1


def test_hostile_answers_are_wrong_from_any_thread_and_the_algebra_goes_on(monkeypatch):
    hostile = ["9^{9^{9^{9}}}", "(10^{12})!", "(x+y+1)^{99999}", "(" * 900 + "2" + ")" * 900, "10^{10^{12}}"]
    with monkeypatch.context() as patch, ThreadPoolExecutor(3) as threads:
        patch.setattr(checker, "time_limit_s", 0.2)
        assert list(threads.map(lambda answer: boxed(box(answer), ["7", "x+1"]), hostile)) == [0] * len(hostile)
    assert boxed(box("1+x"), "x+1") == 1


def test_dead_algebra_processes_are_replaced():
    assert boxed(box("1+x"), "x+1") == 1
    connections = [connection for _, connection in checker._idle]
    os.killpg(checker._server.pid, signal.SIGKILL)
    assert all(connection.poll(60) for connection in connections)
    assert boxed(box("1+x"), "x+1") == 1


def test_numbers_need_no_sympy_and_nothing_outlives_the_caller():
    script = r"""
import sys, psutil
from tailrace import rewards

assert [rewards.default(text, "18") for text in ("18", "17", r"\boxed{18 eggs}", r"\boxed{1/2}")] == [1, 0, 1, 0]
assert rewards.default(r"\boxed{Lyon}", "Paris") == 0
assert not psutil.Process().children()
assert rewards.boxed(r"\boxed{1+x}", "x+1") == 1
assert not {"sympy", "torch", "numpy", "pydantic"} & set(sys.modules)
print(psutil.Process().children()[0].pid)
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert not psutil.pid_exists(int(done.stdout))
