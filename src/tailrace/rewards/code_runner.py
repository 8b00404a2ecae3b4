"""Running a response's program against its tests. What is expected never enters the sandbox that the program is in."""

import json
import marshal
import math
import re
import time
from typing import Any

from tailrace.usercode.assertions import Assertions
from tailrace.usercode.preamble import preamble
from tailrace.usercode.sandbox import Programs, Sandbox, Session, Stopped
from tailrace.usercode.sandbox.inside import calls
from tailrace.usercode.testcases import Calls, Streams, Tests

TOLERANCE = 1e-6

_DECIMAL = re.compile(r"[-+]?[0-9]*\.[0-9]+(?:[eE][-+]?[0-9]+)?")


class Runner:
    """A scoring process gives it the run's settings."""

    def __init__(self) -> None:
        self.sandbox = Sandbox()
        self.time_limit_s = math.inf  # for all the tests of a response

    def failure(self, program: str, tests: Tests) -> str | None:
        """Return why the program fails, or None if it passes. Raises ValueError if the tests are at fault."""
        if not program.strip():
            return "there is no program"
        end = time.monotonic() + self.time_limit_s
        try:
            match tests:
                case Streams():
                    return self._run_streams(program, tests, end)
                case Calls():
                    return self._run_calls(program, tests, end)
                case Assertions():
                    return self._run_assertions(program, tests, end)
        except Stopped as stopped:
            return str(stopped)

    def _deadline(self, end: float) -> float:
        return min(end, time.monotonic() + self.sandbox.timeout_s)

    def _run_streams(self, program: str, tests: Streams, end: float) -> str | None:
        with Programs(self.sandbox) as programs:
            imports = preamble(program)
            programs.wait_until_ready()
            for number, (stdin, expected) in enumerate(tests.pairs, 1):
                output = programs.run(program, stdin, self._deadline(end), imports)
                if output.status:
                    said = output.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                    return f"exit status {output.status} in test {number}: {said[:200]}"
                if not _same_output(output.stdout, expected):
                    return f"wrong output in test {number}"
        return None

    def _run_calls(self, program: str, tests: Calls, end: float) -> str | None:
        with Session(self.sandbox, calls.__name__) as session:
            start = marshal.dumps(("program", preamble(program), program))
            session.wait_until_ready()
            session.send(start, self._deadline(end))
            function = _ask(session, ["find", tests.function], self._deadline(end), _room(""))
            for number, (arguments, accepted) in enumerate(tests.pairs, 1):
                request = ["call", function, *calls.encode([arguments, {}], _not_data)]
                room = _room(json.dumps([request, calls.encode(accepted, _not_data)]))
                result = _ask(session, request, self._deadline(end), room)
                if not any(_same_value(result, expected) for expected in accepted):
                    return f"wrong result in test {number}"
        return None

    def _run_assertions(self, program: str, tests: Assertions, end: float) -> str | None:
        given = tests.given
        if given and program.lstrip("\n")[:1] in " \t":  # the body of the function that the prompt began
            program, given = f"{given}\n{program}", ""
        with Session(self.sandbox, calls.__name__) as subject, Session(self.sandbox, calls.__name__) as tester:
            tester_given = f"{tests.imports}\n{tests.given}"
            tester.wait_until_ready()
            subject.wait_until_ready()
            deadline = self._deadline(end)
            subject.send(marshal.dumps(("program", preamble(given + program), given, program)), deadline)
            tester.send(marshal.dumps(("tests", tester_given, tests.source, tests.code, tests.names)), deadline)
            while (message := tester.receive(deadline)).startswith(calls.REQUEST):
                subject.send(message[1:], deadline)
                tester.send(subject.receive(deadline), deadline)
        reason = message[1:].decode(errors="replace")
        if message.startswith(calls.BROKEN):
            raise ValueError(f"the code scorer cannot use these tests: {reason}")
        return None if message == calls.PASSED else reason


runner = Runner()


def _room(expected: str) -> int:
    """Return the size over which a result is wrong unread, since reading takes many times its size in memory."""
    return 8 * len(expected) + (1 << 20)


def _ask(session: Session, request: list[Any], deadline: float, most_bytes: int) -> Any:
    """Return the result in the form of `calls.encode`, which is never decoded here."""
    session.send(json.dumps(request).encode(), deadline)
    try:
        outcome, result, detail, *_ = json.loads(session.receive(deadline, most_bytes))
    except (ValueError, TypeError, RecursionError):
        raise Stopped("the program's reply cannot be read") from None
    if outcome != "return":
        raise Stopped(f"{result!s:.80}: {detail!s:.200}")
    return result


def _not_data(value: Any) -> int:
    raise ValueError(f"the code scorer cannot use these tests: an argument is a {type(value).__name__}")


def _same_value(result: Any, expected: Any) -> bool:
    """The tests came from JSON, where a tuple is a list and every key is text."""
    match result, expected:
        case [*items] | {"tuple": [*items]}, [*due]:
            return len(items) == len(due) and all(map(_same_value, items, due))
        case {"dict": [*pairs]}, dict():
            found = {str(pair[0]): pair[1] for pair in pairs if isinstance(pair, list) and len(pair) == 2}
            same_keys = len(pairs) == len(expected) and found.keys() == set(map(str, expected))
            return same_keys and all(_same_value(found[str(key)], due) for key, due in expected.items())
        case {"int": digits}, int():
            return bool(digits == hex(expected))
        case int() | float(), float():
            return result == expected or (abs(result) < 1e308 and _close(result, expected))
    return not isinstance(result, dict) and result == expected


def _same_output(stdout: bytes, expected: str) -> bool:
    """Spacing within a line and blank lines do not count. A decimal fraction need only be close."""
    if len(stdout) > _room(expected):
        return False
    lines, due = (
        [words for line in text.split("\n") if (words := line.split())]
        for text in (stdout.decode(errors="replace"), expected)
    )
    if list(map(len, lines)) != list(map(len, due)):
        return False
    return all(line == words or all(map(_same_word, line, words)) for line, words in zip(lines, due, strict=True))


def _same_word(word: str, expected: str) -> bool:
    try:
        return word == expected or (bool(_DECIMAL.fullmatch(expected)) and _close(float(word), float(expected)))
    except ValueError:
        return False


def _close(number: float, expected: float) -> bool:
    return math.isclose(number, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
