import pytest

from tailrace.tools import Call, Outcome, read_calls

ADD = '{"name": "add", "arguments": {"a": 1}}'


@pytest.mark.parametrize(
    "turn",
    [
        f"Let me see.\n<tool_call>\n{ADD}\n</tool_call>",
        f"<tool_call>{ADD}",
        f"<|python_tag|>{ADD}",
        f"I will add.[TOOL_CALLS][{ADD}]",
        '<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}</tool_call>',
        ' {"name": "add", "parameters": {"a": 1}}\n',
        f"[TOOL_CALLS] [{ADD}]",
        f"[{ADD}]",
    ],
)
def test_each_familys_form(turn):
    assert read_calls(turn) == [Call("add", {"a": 1})]


@pytest.mark.parametrize("turn", ["", "18", "[]", "[1, 2]", '{"name": "Ada"}', f"Like {ADD}", "[" * 100_000])
def test_an_response_is_no_call(turn):
    assert read_calls(turn) == []


@pytest.mark.parametrize(
    "inside",
    [
        "",
        "add(1)",
        "[]",
        '{"name": 3}',
        '{"name": "add", "arguments": [1]}',
        ADD[:-1],
        ADD.replace("1", "[" * 900 + "]" * 900),
    ],
)
def test_a_broken_call_keeps_its_place_among_the_others(inside):
    broken, good = read_calls(f"<tool_call>{inside}</tool_call> <tool_call>{ADD}</tool_call>")
    assert (broken.problem, good) == ("error", Call("add", {"a": 1}))
    assert "must be JSON" in broken.text


def test_the_calls_of_one_turn_are_limited():
    *made, last = read_calls(f"<tool_call>{ADD}</tool_call>" * 1000)
    assert (len(made), last) == (16, Outcome("only the first 16 calls of a turn are made", problem="error"))
