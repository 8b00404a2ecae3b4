"""Tests that are Python: which of them must be called, and which of their names are the program's.

Nothing here runs code. Tests that cannot be used raise ValueError.
"""

import ast
import builtins
import sys
import warnings
from collections.abc import Iterator
from itertools import zip_longest
from types import CodeType
from typing import Any, NamedTuple

from tailrace.usercode.preamble import importable, preamble
from tailrace.usercode.sandbox.inside.calls import CHECKED

_LIBRARIES = ("numpy", "pandas", "pytest", "scipy", "sympy", "torch", "sortedcontainers")
_MEMBERS = {
    "fractions": ("Fraction",),
    "decimal": ("Decimal",),
    "datetime": ("date", "timedelta", "timezone"),
    "io": ("StringIO", "BytesIO"),
    "pytest": ("approx", "raises"),
    "numpy": ("allclose", "array_equal"),
    "numpy.testing": ("assert_allclose", "assert_equal", "assert_almost_equal", "assert_array_equal"),
}
_HELPERS = {
    "np": "import numpy as np",
    "pd": "import pandas as pd",
    **{name: f"import {name}" for name in _LIBRARIES},
    **{name: f"from {module} import {name}" for module, names in _MEMBERS.items() for name in names},
}
"""What tests often use without importing it. From the program, it would be told what is expected."""
_COMPARING = ("isclose", "fabs", "eq", "Counter", "OrderedDict", "defaultdict", "deque", "copy", "deepcopy")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)


class Assertions(NamedTuple):
    source: str
    code: CodeType
    """The source, which also calls `CHECKED` before each assertion."""
    names: list[str]
    """What the tests take from the program."""
    given: str
    """The code that the prompt showed, which both the program and the tests may use."""
    imports: str
    """Those that the tests leave out."""


def read_assertions(source: str, entry_point: Any, prompt: Any) -> Assertions:
    tree = _parsed(source)
    if not _asserts(tree):
        raise ValueError(f"there is no assertion in {source!r:.80}")
    if any(isinstance(node, ast.ClassDef) and "TestCase" in ast.dump(node) for node in tree.body):
        raise ValueError("unittest's classes are not supported: write assertions")
    given = ""
    if isinstance(prompt, str) and entry_point:
        try:
            given = prompt if _bound(_parsed(prompt)) else ""
        except ValueError:
            given = ""  # it is prose
    names = _used(_parsed(str(entry_point or "")))
    if missing := list(_missing_calls(tree, entry_point)):
        tree = _parsed(source := "\n".join([source, *missing]))
    used, nodes = _used(tree), list(ast.walk(tree))
    if not any(_asserts(node) for node in tree.body if not isinstance(node, _DEFINITIONS) or node.name in used):
        raise ValueError(f"nothing calls the code that has the assertions: {source!r:.80}")
    bound = _bound(tree) | _bound(_parsed(given))
    free = [name for name in used if name not in bound and name not in names]
    dotted = {getattr(node.value, "id", "") for node in nodes if isinstance(node, ast.Attribute)}
    imports = {name: statement for name in free if (statement := _import_of(name, dotted))}
    # A program must not supply `set` or `math` to its tests. But in some of MBPP it is asked to define `sum`.
    names += [name for name in free if not hasattr(builtins, name) and name not in imports]
    called = [name for name in _called(tree) if name in free]
    if standard := {name for name in called if name in importable() and name not in _COMPARING}:
        names += _under_test(tree, names, standard)
    if not names:
        names = sorted(called, key=lambda name: hasattr(builtins, name))[:1]
    if not names:
        raise ValueError(f"they use nothing of the program: {source!r:.80}")
    own = [preamble(given + source), *(statement for name, statement in imports.items() if name not in names)]
    return Assertions(source, _with_marks(tree), names, given, "\n".join(own))


def _missing_calls(tree: ast.Module, entry_point: Any) -> Iterator[str]:
    """Tests that are only defined would pass whatever the program does."""
    used = _used(tree)
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name not in used:
            methods = [each for each in node.body if isinstance(each, _DEFINITIONS)]
            tests = [each for each in methods if each.name.lower().startswith("test")]
            if tests and (node.bases or any(each.name.lower().startswith(("setup", "teardown")) for each in methods)):
                raise ValueError(f"{node.name} has a base class, a setup or a teardown, which are not supported")
            yield from (_call(test, f"{node.name}().") for test in tests)
        elif isinstance(node, _FUNCTIONS) and node.name not in used:
            if node.name == "check" and node.args.args and isinstance(node, ast.FunctionDef):
                if not entry_point:
                    raise ValueError("they define check(candidate), but no 'entry_point' names the function for it")
                yield f"check({entry_point})"
            elif node.name.startswith("test") or (not _required(node) and (node.name == "main" or _asserts(node))):
                yield _call(node)


def _call(test: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, owner: str = "") -> str:
    yields = any(isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield) for node in test.body)
    if not isinstance(test, ast.FunctionDef) or yields:
        raise ValueError(f"nothing runs {test.name}, which is not a plain function")
    if _required(test) > bool(owner):
        raise ValueError(f"nothing calls {test.name}, which takes arguments")
    return f"{owner}{test.name}()"


def _required(function: ast.FunctionDef | ast.AsyncFunctionDef) -> int:
    arguments = function.args
    return len(arguments.posonlyargs + arguments.args) - len(arguments.defaults) + arguments.kw_defaults.count(None)


def _import_of(name: str, dotted: set[str]) -> str | None:
    """Return the import that the tests mean by a name. A module is meant only if they use something in it."""
    if name in sys.stdlib_module_names:
        return f"import {name}" if name in dotted else None
    return _HELPERS.get(name) or importable().get(name)


def _under_test(tree: ast.Module, names: list[str], standard: set[str]) -> list[str]:
    """Return those of the `standard` functions without which an assertion would use nothing of the program."""
    found: list[str] = []
    origins: dict[str, list[str]] = {}  # the names from which each variable's value comes, outermost first
    unknown = [node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)]

    def sources(node: ast.AST) -> list[str]:
        return list(dict.fromkeys(origin for name in _used(node) for origin in [name, *origins.get(name, [])]))

    def visit(node: ast.AST) -> None:
        match node:
            case ast.Assert() | ast.If() | ast.Expr() if _is_check(node):
                reached = sources(getattr(node, "test", node))
                if {*names, *found, *unknown}.isdisjoint(reached):
                    found.extend([name for name in reached if name in standard][:1])
                return
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value) | ast.For(iter=value):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                for target in targets:
                    origins.update(dict.fromkeys(_bound(target), sources(value)))
                    origins.update({name: sources(node) for name in _used(target)})
            case ast.Expr() | ast.AugAssign() | ast.withitem():  # it may change any variable in it
                origins.update(dict.fromkeys([*_bound(node), *(origins.keys() & _used(node))], sources(node)))
            case ast.FunctionDef() | ast.ClassDef():
                origins[node.name] = sources(node)
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                visit(child)

    visit(tree)
    return found


def _asserts(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Assert | ast.Raise) or _is_asserting_call(node) for node in ast.walk(tree))


def _is_asserting_call(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
            return name.startswith("assert") or name == "raises"
    return False


def _is_check(node: ast.AST) -> bool:
    """Whether to reach this statement is to test something. `if wrong: raise` is, though it passes by not raising."""
    match node:
        case ast.Expr() | ast.Assign() | ast.Return():
            return any(map(_is_asserting_call, ast.walk(node)))
        case ast.With():
            return any(_is_asserting_call(item.context_expr) for item in node.items)
        case ast.If() | ast.Try():
            handled = [each for handler in getattr(node, "handlers", []) for each in handler.body]
            return any(map(_fails, [*node.body, *node.orelse, *handled]))
    return isinstance(node, ast.Assert)


def _fails(node: ast.stmt | None) -> bool:
    return isinstance(node, ast.Raise) or (isinstance(node, ast.Assert) and not getattr(node.test, "value", True))


def _with_marks(tree: ast.Module) -> CodeType:
    def marked(block: list[ast.stmt]) -> Iterator[ast.stmt]:
        for node, following in zip_longest(block, block[1:]):
            # A loop's `else` or the next statement may fail unless this one jumps past it.
            if _is_check(node) or any(map(_fails, [following, *getattr(node, "orelse", [])])):
                mark = ast.Expr(ast.Call(ast.Name(CHECKED, ast.Load()), [], []))
                yield ast.fix_missing_locations(ast.copy_location(mark, node))
            yield node

    for node in list(ast.walk(tree)):
        for field in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, field, None), list):
                block[:] = list(marked(block))
    with warnings.catch_warnings(action="ignore"):
        return compile(tree, "tests.py", "exec", dont_inherit=True, optimize=0)


def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # data sets are full of invalid escapes
            compile(source, "tests", "exec", dont_inherit=True)
            return ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"line {error.lineno} is not Python ({error.msg}): {error.text or source!r:.80}") from None


def _used(tree: ast.AST) -> list[str]:
    """Return the names that the code reads, outermost first."""
    names = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
    return list(dict.fromkeys(names))


def _called(tree: ast.AST) -> list[str]:
    return [node.func.id for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]


def _bound(tree: ast.AST) -> set[str]:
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
