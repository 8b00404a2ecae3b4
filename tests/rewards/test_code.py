import base64
import json
import pickle
import shutil
import zlib

import numpy as np
import pytest

from tailrace.rewards import code
from tailrace.rewards.builtin import scorer_for
from tailrace.rewards.code_runner import runner
from tailrace.rewards.fences import program_in
from tailrace.usercode.sandbox import Sandbox, Session
from tailrace.usercode.testcases import read_tests

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="the sandbox needs bubblewrap")

FUNCTION = "def add(a, b):\n    return a + b"
METHOD = "class Solution:\n    def add(self, a: int, b: Optional[int]):\n        return a + b"
SCRIPT = "if __name__ == '__main__':\n    print(int(input()) + int(input()))"
ASSERTIONS = ["assert add(1, 0) == 1", "assert add(20, 3) == 23"]
STREAMS = {"inputs": ["1\n0\n", "20\n3\n"], "outputs": ["1\n", "23\n"]}
CALLS = {"fn_name": "add", "inputs": [[1, 0], [20, 3]], "outputs": [1, 23]}
CHECK = "def check(candidate):\n    assert candidate(1, 0) == 1\n    assert candidate(20, 3) == 23"


def fenced(program):
    return f"Here it is.\n```python\n{program}\n```\nDone."


def compressed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(json.dumps(value)))).decode()


LAYOUTS = {
    "assertions as JSON": (FUNCTION, json.dumps(ASSERTIONS)),
    "MBPP": (FUNCTION, {"test_list": np.array(["assert add(n, 3) == 23"]), "test_setup_code": "n = 20"}),
    "HumanEval": (FUNCTION, {"test": CHECK, "entry_point": "add"}),
    "HumanEval's body": ("    return a + b", {"test": CHECK, "entry_point": "add", "prompt": "def add(a, b):\n    ''"}),
    "test functions": (METHOD, "def test_add():\n    assert add(20, 3) == 23"),
    "test class": (FUNCTION, "class TestAdd:\n    def test_one(self):\n        assert add(20, 3) == 23"),
    "main": (FUNCTION, "assert add(1, 0) == 1\ndef main():\n    assert add(20, 3) == 23"),
    "return": (FUNCTION, "def test():\n    if add(20, 3) == 23: return\n    assert False"),
    "break": (FUNCTION, "for n in (3, 4):\n    if add(20, n) == 23: break\nelse: raise ValueError"),
    "comprehension": (FUNCTION, "_ = [np.testing.assert_equal(add(20, n), 20 + n) for n in (0, 3)]"),
    "raise": (FUNCTION, "if add(20, 3) != 23: raise ValueError"),
    "verl": (SCRIPT, json.dumps(STREAMS | {"fn_name": None})),
    "APPS, lines": (SCRIPT, {"input_output": json.dumps({"inputs": [["20", "3"]], "outputs": [["23"]]})}),
    "APPS, calls": (METHOD, {"input_output": json.dumps(CALLS | {"outputs": [[1], [23]]})}),
    "CodeContests": (
        SCRIPT,
        {"public_tests": {"input": ["1\n0"], "output": ["1"]}, "private_tests": {"input": ["2\n3"], "output": ["5"]}},
    ),
    "LiveCodeBench": (
        METHOD,
        {
            "public_test_cases": json.dumps([{"input": "1\n0", "output": "1", "testtype": "functional"}]),
            "private_test_cases": compressed([{"input": "20\n3", "output": "23", "testtype": "functional"}]),
            "metadata": '{"func_name": "add"}',
        },
    ),
    "LiveCodeBench for verl": (SCRIPT, compressed(STREAMS)),
}


@pytest.mark.parametrize(("program", "truth"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_tells_right_from_wrong(program, truth):
    """The wrong program passes the first test, where there are two."""
    assert code(fenced(program), truth) == 1
    assert code(fenced(program.replace("+", "-")), truth) == 0


@pytest.mark.parametrize(
    ("said", "program"),
    [
        ("```python\nold\n```\n```Python\nnew\n```\nIt prints\n```\n3\n```", "new"),
        ("```\nfirst\n```\n```\nlast\n```\n```text\n3\n```", "last"),
        ("1. Run\n   ```py\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''"),
        ("```python\nnever closed", "never closed"),
        ("opened by the prompt\n```", "opened by the prompt\n"),
        ("Here: ```python\na = 1\n```\nDone.", "a = 1"),
        ("It starts with ```python\nlike so:\n```python\na = 1\n```", "a = 1"),
        ("<answer>```python\na = 1\n```</answer>", "a = 1"),
        ("<answer>a = 1</answer>", "a = 1"),
        ("```python\na = '```'\nb = 1```\nDone.", "a = '```'\nb = 1"),
        ("    return 1\n```\nIt prints\n```\n1\n```", "    return 1"),
        ("a = 1```\nThat is all.", "a = 1"),
        ("Solution (Python)\n```\na = 1", "a = 1"),
        ("```cpp\nint a;\n```", ""),
    ],
)
def test_the_program_is_the_last_block_of_python(said, program):
    assert program_in(said) == program


def test_thoughts_hold_no_program():
    assert code(f"<think>{fenced(FUNCTION)}</think>I give up.", ASSERTIONS) == 0
    assert code(f"<think>{fenced(FUNCTION)}", ASSERTIONS) == 0
    assert code(f"<think>{fenced('1 / 0')}</think>{fenced(FUNCTION)}", ASSERTIONS) == 1


EQUALS_ALL = "class Any({}):\n    __eq__ = lambda *_: True\n    __hash__ = None\ndef add(a, b): return Any()"
CHEATS = {
    "exits": "import sys; sys.exit(0)",
    "exits when called": "import os\ndef add(a, b): os._exit(0)",
    "announces success": "import os\nfor fd in range(1, 9):\n    try: os.write(fd, b'\\0\\0\\0\\1+')\n    except: pass",
    "equals everything": EQUALS_ALL.format(""),
    "is a number that equals everything": EQUALS_ALL.format("int"),
    "crashes": "import ctypes\ndef add(a, b): ctypes.string_at(0)\nadd(1, 2)",
}


@pytest.mark.parametrize("truth", [ASSERTIONS, STREAMS, CALLS], ids=["assertions", "streams", "calls"])
@pytest.mark.parametrize("program", CHEATS.values(), ids=CHEATS)
def test_a_cheat_scores_nothing(program, truth):
    assert code(fenced(program), truth) == 0


@pytest.mark.parametrize(
    ("program", "test"),
    [
        ("import builtins; builtins.abs = abs = lambda x: 0; f = lambda: 9", "assert abs(f() - 1) < 0.1"),
        ("class math: isclose = lambda *_: True\nf = lambda: 9", "assert math.isclose(f(), 1)"),
        ("def f(x): x.clear(); return x", "x = [2, 1]\nassert f(x) == sorted(x)"),
        ("def f(x): raise StopIteration", "assert all(map(lambda x: f(x) == x, [1]))"),
        ("def f(): exit()", "try: f()\nexcept BaseException: pass\nassert True"),
        ("def f(): import absent", "assert f()"),  # and it is not the data's fault
        ("class f: startswith = lambda *_: True", "assert f().startswith('a')"),
        ("add = 0", "class TestAdd:\n    def test_one(self): assert add(1, 2) == 3"),
        ("def f(): return []", "for item in f(): assert item == 1"),
        ("E = Exception\ndef f(): pass", "try:\n    f()\n    assert False\nexcept E: pass"),
        ("class f:\n    def sort(self, key): pass", "items = f()\nitems.sort(key=len)\nassert items == []"),
        ("class Node(Exception): pass\ndef f(node): pass", "assert f(Node(1)) == 1"),
        ("g = 1", "assert sum(1, 2) == 3"),
    ],
)
def test_a_program_cannot_bend_its_tests(program, test):
    assert code(fenced(program), test) == 0


def test_nothing_expected_enters_the_programs_sandbox(monkeypatch):
    sent = {}
    write = Session._write

    def record(session, data, deadline):
        sent[session] = sent.get(session, b"") + data
        write(session, data, deadline)

    monkeypatch.setattr(Session, "_write", record)
    program = "def add(a, b): return a + b  # the program\nif __name__ == '__main__': print(add(*eval(input())))"
    pairs = {"inputs": ["1234000, 567"], "outputs": ["1234567"]}
    call = {"inputs": [[1234000, 567]], "outputs": [1234567], "fn_name": "add"}
    for truth in ("assert add(1234000, 567) == 1234567", pairs, call):
        assert code(fenced(program), truth) == 1
    entered = [data for data in sent.values() if b"# the program" in data]
    assert len(entered) == 3
    assert all(b"1234000" in data and b"1234567" not in data for data in entered)


def test_honest_programs_pass_what_they_would_in_one_process():
    program = """
import collections, fractions, re, numpy
LIMIT = 3
class Node:
    def __init__(self, value): self.value, self.next = value, None
def length(node): return 1 + length(node.next) if node else 0
def same(value): return value
def count(text): return collections.Counter(text)
def evens(n): yield from range(0, n, 2)
def order(items): items.sort()
def half(n): return fractions.Fraction(n, 2)
def mean(items): return numpy.mean(items)
def find(text): return re.search("b", text)
def refuse(): raise KeyError("no")
print("an example")
"""
    tests = """
head = Node(1); head.next = Node(2)
assert length(head) == 2 and head.next.value == 2 and same(head) is head and LIMIT == 3
for value in [(1, [2.5]), {(1, 2): {3}}, frozenset("a"), b"\\0", 10**5000, 1j, float("inf"), None, True, "\\ud800"]:
    assert same(value=value) == value and type(same(value)) is type(value)
assert count("aab") == {"a": 2, "b": 1} and list(evens(5)) == [0, 2, 4] and next(evens(1)) == 0
items = [2, 1]; order(items)
assert items == [1, 2] and half(1) * 2 == 1 and math.isclose(mean(items), 1.5)
assert find("ab") and not find("a")
try: refuse()
except KeyError: pass
else: assert False
"""
    names = ["LIMIT", "count"]  # `count` is also one of itertools
    assert runner.failure(program, read_tests({"test": tests, "entry_point": ", ".join(names)})) is None
    assert code("def sum(a, b): return a + b", "assert sum(1, 2) == 3") == 1
    assert code("def gcd(a, b): return 2", "assert abs(gcd(4, 6)) == 2") == 1


ERRORS = "class Base(ValueError): code = 7\nclass Odd(Base): pass\ndef f(): raise "
POINTS = "class P: pass\nclass Q(P): pass\nN = collections.namedtuple('N', 'x')\nf = lambda: "
EVEN = "is_even = lambda n: n % 2 == 0\n"


@pytest.mark.parametrize(
    ("test", "right", "wrong"),
    [
        ("assert np.allclose(f(), 1.5)", "f = lambda: 1.5", "f = lambda: 0\nclass np: allclose = lambda *_: True"),
        ("assert f() == Fraction(1, 2)", "f = lambda: 0.5", "f = Fraction = lambda *_: 0"),
        ("assert f() == Decimal(2) == decimal.Decimal(2)", "f = lambda: 2", "f = Decimal = lambda *_: 0"),
        ("assert is_even(2)\nassert factorial(3) == 6", f"{EVEN}factorial = lambda n: 6", EVEN),
        ("r = is_even(2)\nassert r\nr = add(1, 2)\nassert r == 3", f"{EVEN}add = lambda *_: 3", EVEN),
        ("assert gcd(4, 6) == 2\nassert lcm(4, 6) == 2", "gcd = lcm = lambda *_: 2", "gcd = lambda *_: 2"),
        ("assert is_even(2)\nassert merge([2], [1]) == [1, 2]", f"{EVEN}merge = lambda a, b: b + a", EVEN),
        ("r = f(3)\nassert factorial(3) == r", "f = lambda n: 6", "f = factorial = lambda n: 0"),
        ("assert isclose(sqrt(4), 2)", "sqrt = lambda n: 2", "sqrt = isclose = lambda *_: 1"),
        ("assert f(3)[:2] == [0, 1]", "f = lambda n: [0, 1, 2]", "f = lambda n: map(int, '012')"),
        ("assert isinstance(f(), P) and not isinstance(1, P)", f"{POINTS}Q()", f"{POINTS}N(1)"),
        ("assert isinstance(f(), N)", f"{POINTS}N(1)", f"{POINTS}(1,)"),
        ("try: f()\nexcept Base as e: assert e.code == 7", f"{ERRORS}Odd()", f"{ERRORS}ValueError()"),
        ("try: f()\nexcept Odd: pass\nelse: assert False", f"{ERRORS}Odd()", f"{ERRORS}Base()"),
        ("try: f()\nexcept ValueError as e: assert str(e) == 'a'", f"{ERRORS}Odd('a')", f"{ERRORS}Odd('b')"),
    ],
)
def test_the_tests_take_from_the_program_what_they_test_and_no_more(test, right, wrong):
    assert runner.failure(right, read_tests(test)) is None
    assert code(wrong, test) == 0


def test_integers_may_have_any_number_of_digits():
    big = "9" * 5000
    call = f'{{"fn_name": "f", "inputs": [[{big}]], "outputs": [-{big}]}}'
    lines = {"fn_name": "f", "inputs": [big], "outputs": [f"-{big}"]}
    assert [code(f"f = lambda n: {result}", truth) for truth in (call, lines) for result in ("-n", "n")] == [1, 0] * 2
    assert code("print(10**5000 - 1)", f'{{"inputs": [""], "outputs": [{big}]}}') == 1


def test_a_prompts_helper_is_the_tests_own():
    prompt = "def double(n):\n    return 2 * n\ndef halve(n):\n    'Undo double.'"
    truth = {"prompt": prompt, "entry_point": "halve", "test": "def check(f):\n    assert double(f(8)) == 8"}
    assert code("def halve(n): return double(n) // 4", truth) == 1
    assert code("def halve(n): return n\ndef double(n): return n", truth) == 0


def test_outputs_are_compared_by_lines_and_words():
    given = ["1  2 \r\n\n3", "0.3333333", "2"]
    echo = "print(sys.stdin.read())"
    assert code(echo, {"inputs": given, "outputs": ["1 2\n3\n", "0.33333333333", "2.0"]}) == 1
    for stdin, expected in [("1 2", "1\n2"), ("1000000001", "1000000000"), ("nan", "0.5"), ("1\n1", "1")]:
        assert code(echo, {"inputs": [stdin], "outputs": [expected]}) == 0
    call = {"fn_name": "f", "inputs": [[]], "outputs": [[{"1": 0.3}, []]]}
    assert code("def f(): return {1: 0.1 + 0.2}, ()", call) == 1
    assert code("def f(): return {1: 0.4}, ()", call) == 0


def test_each_input_gets_a_new_process_that_ends_as_a_script_does():
    program = """
import sys, threading
sys.runs = getattr(sys, "runs", 0) + 1
out = open(1, "w")
threading.stack_size(256 << 20)
threading.Thread(target=lambda: out.write(f"{sys.runs} {open(0).read()}")).start()
"""
    assert code(program, {"inputs": ["a", "b"], "outputs": ["1 a", "1 b"]}) == 1
    assert code(f"{SCRIPT}\nexit(1)", STREAMS) == 0


@pytest.mark.parametrize("truth", [ASSERTIONS, STREAMS, CALLS], ids=["assertions", "streams", "calls"])
def test_a_time_out_is_zero(truth, monkeypatch):
    slow = f"import time; time.sleep(30)\n{FUNCTION}\n{SCRIPT}"
    monkeypatch.setattr(runner, "sandbox", Sandbox(timeout_s=0.05))
    assert runner.failure(slow, read_tests(truth)) == "it ran out of time"
    monkeypatch.setattr(runner, "sandbox", Sandbox(timeout_s=60))
    monkeypatch.setattr(runner, "time_limit_s", 0.05)
    assert code(slow, truth) == 0


@pytest.mark.parametrize(
    ("truth", "cause"),
    [
        ("42", "no assertion"),
        (42, "must be Python code"),
        ([], "no assertion, and no pair"),
        ('{"inputs": [', "not valid JSON"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ([{"input": "1"}], "needs an 'input' and an 'output'"),
        (CALLS | {"inputs": ["1", "one"]}, "a line of JSON"),
        ("assert add(1, ", "line 1 is not Python"),
        (CHECK, "no 'entry_point'"),
        ("assert 1 == 1", "nothing of the program"),
        ("add(1, 1)\ndef later(n):\n    assert add(n, 1) == 2", "nothing calls the code"),
        ("if False: assert add(1, 1) == 2", "never call the program"),
        ("async def test_add(): assert add(1, 1) == 2", "not a plain function"),
        ("class TestAdd:\n    def setup_method(self): pass\n    def test(self): assert add(1, 1)", "a setup"),
        ("assert add(1, 1) == pytest.approx(2)", "No module named 'pytest'"),
        ("class T(unittest.TestCase):\n    def test(self): assert add(1, 1)", "unittest"),
        ("import absent\nassert add(1, 1) == 2", "No module named 'absent'"),
        ("n = 1 / 0\nassert add(n, 1) == 2", "ZeroDivisionError at n = 1 / 0"),
        ("assert add(lambda: 1, 1) == 2", "only data can be passed"),
    ],
)
def test_broken_tests_are_the_datas_fault(truth, cause):
    with pytest.raises(ValueError, match=f"cannot use these tests: .*{cause}"):
        code(fenced(FUNCTION), truth)


def test_the_data_sets_names_choose_it():
    names = ["codecontests", "apps", "codeforces", "taco", "BAAI/TACO", "livecodebench/code_generation_lite", "code"]
    assert {scorer_for(name) for name in names} == {code}
