"""The tests that a model's program must pass, read from the layouts of the common data sets.

Nothing here runs code. Tests that cannot be used raise ValueError, since they are the data's fault.
"""

import base64
import json
import pickletools
import zlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from tailrace.usercode.assertions import Assertions, read_assertions
from tailrace.usercode.sandbox.rules import FILE_BYTES

_SOURCES = (
    "code",
    "codecontests",
    "code_contests",
    "apps",
    "codeforces",
    "taco",
    "mbpp",
    "humaneval",
    "openai_humaneval",
)
_ASSERTIONS = ("test_list", "test", "tests")
_SETUP = ("test_imports", "test_setup_code")
_PAIRS = ("input_output", "public_test_cases", "private_test_cases", "public_tests", "private_tests", "generated_tests")
COLUMNS = (*_ASSERTIONS, *_PAIRS, "inputs", "outputs")
"""The columns that hold tests."""
_COMPANIONS = (*_SETUP, "entry_point", "fn_name", "metadata")
_REFUSAL = "the code scorer cannot use these tests"


class Streams(NamedTuple):
    pairs: list[tuple[str, str]]
    """Standard input, and the output that is expected."""


class Calls(NamedTuple):
    function: str
    pairs: list[tuple[list[Any], list[Any]]]
    """Arguments, and the results that are accepted."""


Tests = Assertions | Streams | Calls


def chooses_code(data_source: str) -> bool:
    """Whether this `data_source` is scored by `code` when no function is named. It may be verl's name or the hub's."""
    name = data_source.casefold()
    return name.rpartition("/")[2] in _SOURCES or name.startswith("livecodebench")


def tests_in_row(row: Mapping[str, Any], answer_key: str) -> dict[str, Any]:
    """Return a ground truth made of a row's columns: its answer, or else all that hold tests, and how to run them."""
    companions = [*_COMPANIONS, *(["prompt"] if row.get("entry_point") and isinstance(row.get("prompt"), str) else [])]
    truth = {key: row[key] for key in companions if key in row}
    if row.get(answer_key) is None and answer_key in COLUMNS:
        return truth
    if row.get(answer_key) is None:
        return truth | {key: row[key] for key in COLUMNS if key in row}
    if answer_key in COLUMNS:
        return truth | {answer_key: row[answer_key]}
    answer = _decoded(row[answer_key])
    return truth | (dict(answer) if isinstance(answer, Mapping) else {"tests": answer})


class NoTests(ValueError):
    """The tests are not broken, but there are none. Such a row is skipped, like one with a blank answer."""


def read_tests(truth: Any) -> Tests:
    try:
        return _read(truth)
    except (ValueError, RecursionError) as error:
        raise (NoTests if isinstance(error, NoTests) else ValueError)(f"{_REFUSAL}: {error}") from None


def _read(truth: Any) -> Tests:
    truth = _decoded(truth)
    given = truth if isinstance(truth, Mapping) else {"tests": truth}
    fields = {key: value for key, value in given.items() if _plain(value) not in (None, "", [])}
    cases, assertions = _cases(fields), []
    for key in (*_ASSERTIONS, *_PAIRS):
        value = _decoded(fields.get(key, []))
        if isinstance(value, Mapping):
            cases += _cases(value)
            fields = {"fn_name": value.get("fn_name")} | fields
        elif isinstance(value, list) and all(isinstance(case, Mapping) for case in value):
            if not all("input" in case and "output" in case for case in value):
                raise ValueError(f"each case needs an 'input' and an 'output', unlike {value!r:.80}")
            cases += [(_plain(case["input"]), _plain(case["output"])) for case in value]
            fields = {"fn_name": next((case.get("fn_name") for case in value), None)} | fields if value else fields
        else:
            assertions.append(_code(value, key))
    if assertions and cases:
        raise ValueError("there are both assertions and pairs of input and output")
    if assertions:
        setup = [_code(_decoded(fields[key]), key) for key in _SETUP if key in fields]
        return read_assertions("\n".join(setup + assertions), fields.get("entry_point"), fields.get("prompt"))
    if not cases:
        raise NoTests(f"there is no assertion, and no pair of input and output, in {truth!r:.80}")
    metadata = fields.get("metadata")
    metadata = _decoded(metadata) if "func_name" in str(metadata) else None  # others have a column of this name too
    function = fields.get("fn_name") or (metadata.get("func_name") if isinstance(metadata, Mapping) else None)
    return _calls(function, cases) if function else Streams([(_stream(given), _stream(due)) for given, due in cases])


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, tuple) else value


def _decoded(value: Any) -> Any:
    """Read JSON text, which LiveCodeBench also compresses. Other text is code."""
    if not isinstance(value, str):
        return _plain(value)
    if value.startswith("eJ") and " " not in value:
        value = _uncompressed(value)
    if not value.lstrip().startswith(("{", "[")):
        return value
    try:
        return _loads(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"{value!r:.80} is not valid JSON: {error}") from None


def _loads(text: str) -> Any:
    """`int` alone refuses text of over 4,300 digits."""
    return json.loads(text, parse_int=lambda digits: int(digits if len(digits) < 600 else Decimal(digits)))


def _uncompressed(text: str) -> str:
    """It is a pickle of one string, which is read without unpickling anything."""
    try:
        operations = list(pickletools.genops(zlib.decompress(base64.b64decode(text))))
    except zlib.error as error:
        raise ValueError(f"they cannot be decompressed: {error}") from None
    strings = [argument for _, argument, _ in operations if isinstance(argument, str)]
    if len(strings) != 1:
        raise ValueError("compressed tests must be one JSON text")
    return strings[0]


def _cases(fields: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    keys = ("inputs", "outputs") if "inputs" in fields or "outputs" in fields else ("input", "output")
    inputs, outputs = (_decoded(fields.get(key, [])) for key in keys)
    if not isinstance(inputs, list) or not isinstance(outputs, list):
        raise ValueError(f"{keys[0]!r} and {keys[1]!r} must be lists")
    if len(inputs) != len(outputs):
        raise ValueError(f"there are {len(inputs)} inputs and {len(outputs)} outputs")
    return list(zip(map(_plain, inputs), map(_plain, outputs), strict=True))


def _stream(value: Any) -> str:
    """APPS gives some inputs and outputs as lists of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError(f"without 'fn_name', inputs and outputs must be text, not {value!r:.80}")
    text = "\n".join(str(Decimal(line) if type(line) is int else line) for line in lines)
    if len(text) >= FILE_BYTES:
        raise ValueError(f"an input or an output is over {FILE_BYTES >> 20} MiB")
    return text


def _calls(function: Any, cases: list[tuple[Any, Any]]) -> Calls:
    if not isinstance(function, str) or not function.isidentifier():
        raise ValueError(f"{function!r:.80} is not the name of a function")
    # APPS and TACO put the results of some problems in lists of one, and do not say which.
    wrapped = all(isinstance(due, list) and len(due) == 1 for _, due in cases)
    pairs = []
    for given, due in cases:
        if isinstance(given, str):
            try:
                arguments = [_loads(line) for line in given.split("\n") if line.strip()]
                pairs.append((arguments, [_loads(due) if isinstance(due, str) else due]))
            except json.JSONDecodeError:
                raise ValueError(f"as text, each argument and result must be a line of JSON: {given!r:.80}") from None
        elif isinstance(given, list):
            pairs.append((given, [due, due[0]] if wrapped else [due]))
        else:
            raise ValueError(f"an input of {function} must be a list of arguments, not {given!r:.80}")
    return Calls(function, pairs)


def _code(value: Any, key: str) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str) for line in lines):
        raise ValueError(f"{key!r} must be Python code or a list of it, not {value!r:.80}")
    return "\n".join(lines)
