"""The tests that a model's program must pass, read from the layouts of the common data sets.

Nothing here runs code. Tests that cannot be used raise ValueError, since they are the data's fault.
"""

import ast
import base64
import builtins
import json
import pickletools
import sys
import warnings
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from tailrace.usercode.preamble import importable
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


class Assertions(NamedTuple):
    source: str
    names: list[str]
    """What the tests take from the program."""
    given: str
    """The code that the prompt showed, which both the program and the tests may use."""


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
        return _assertions("\n".join(setup + assertions), fields.get("entry_point"), fields.get("prompt"))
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
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"{value!r:.80} is not valid JSON: {error}") from None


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
    text = "\n".join(map(str, lines))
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
                arguments = [json.loads(line) for line in given.split("\n") if line.strip()]
                pairs.append((arguments, [json.loads(due) if isinstance(due, str) else due]))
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


def _assertions(source: str, entry_point: Any, prompt: Any) -> Assertions:
    tree = _parsed(source)
    nodes = list(ast.walk(tree))
    if not any(isinstance(node, ast.Assert | ast.Raise) or "assert" in getattr(node, "attr", "") for node in nodes):
        raise ValueError(f"there is no assertion in {source!r:.80}")
    if any(isinstance(node, ast.ClassDef) and "TestCase" in ast.dump(node) for node in tree.body):
        raise ValueError("unittest's classes are not supported: write assertions")
    given = ""
    if isinstance(prompt, str) and entry_point:
        try:
            given = prompt if _bound(_parsed(prompt)) else ""
        except ValueError:
            given = ""  # it is prose
    used = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    names = [node.id for node in ast.walk(_parsed(str(entry_point or ""))) if isinstance(node, ast.Name)]
    # Tests that are only defined would pass whatever the program does.
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name not in used:
            if node.name == "check" and node.args.args:
                if not entry_point:
                    raise ValueError("they define check(candidate), but no 'entry_point' names the function for it")
                source += f"\ncheck({entry_point})"
            elif node.name.startswith("test"):
                if len(node.args.args) > len(node.args.defaults):
                    raise ValueError(f"nothing calls {node.name}, which takes arguments")
                source += f"\n{node.name}()"
    bound = _bound(tree) | _bound(_parsed(given))
    free = [name for name in dict.fromkeys(used) if name not in bound and name not in names]
    # A program must not supply `set` or `math` to its tests. But in some of MBPP it is asked to define `sum`.
    names += [name for name in free if not hasattr(builtins, name) and not _is_standard(name, nodes)]
    if not names:
        called = [node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
        names = sorted((name for name in called if name in free), key=lambda name: hasattr(builtins, name))[:1]
    if not names:
        raise ValueError(f"they use nothing of the program: {source!r:.80}")
    return Assertions(source, names, given)


def _is_standard(name: str, nodes: list[ast.AST]) -> bool:
    """Whether the tests mean the standard library's, although they do not import it."""
    if name in sys.stdlib_module_names:
        return any(isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == name for node in nodes)
    return name in importable()


def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # data sets are full of invalid escapes
            compile(source, "tests", "exec", dont_inherit=True)
            return ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"line {error.lineno} is not Python ({error.msg}): {error.text or source!r:.80}") from None


def _bound(tree: ast.Module) -> set[str]:
    """Return the names that the code defines, in any scope."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
                names.add(name)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.alias(name=name, asname=alias):
                names.add(alias or name.partition(".")[0])
    return names
