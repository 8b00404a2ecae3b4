"""A run uses the code that it read at the start, and knows when a later run has other code."""

import os
import py_compile
import shutil
import subprocess
import sys
import traceback

import pytest

from tailrace.system.child import Child, setting_up
from tailrace.usercode import find
from tailrace.usercode.reading import read_code

FILES = {
    "graded.py": """import importlib, pathlib
import near
from parts import inner

def score():
    import lazy
    from loose import member
    hidden = importlib.import_module("hid" + "den")
    return ["old", near.WORD, inner.WORD, lazy.WORD, member.WORD, hidden.WORD]

def table():
    return pathlib.Path(__file__).with_name("table.txt").read_text()

def fail():
    raise KeyError("old")
""",
    "near.py": "WORD = 'old'",
    "lazy.py": "WORD = 'old'",
    "hidden.py": "WORD = 'old'",
    "parts/__init__.py": "",
    "parts/inner.py": "from .innermost import WORD",
    "parts/innermost.py": "WORD = 'old'",
    "loose/member.py": "WORD = 'old'",
    "launch.py": "STEPS = 'old'",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in {**FILES, "table.txt": "rows"}.items():
        (file := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    return tmp_path / "project"


def edit(*files):
    """The size and the time stay, so a .pyc file still passes for fresh."""
    for file in files:
        before = file.stat()
        file.write_text(file.read_text().replace("old", "new"))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def snapshot(*given):
    return read_code({"reward.function": given})[0]


def fingerprint(*given):
    return read_code({"reward.function": given})[1]["reward.function"]


def in_grandchild(code, function):
    """As in a scoring process, which a worker starts."""

    def worker(connection):
        scorer = Child(lambda own: own.send(function()))
        connection.send(scorer.connection.recv())

    with setting_up(code.install):
        child = Child(worker)
    try:
        return child.connection.recv()
    finally:
        child.kill()


@pytest.mark.parametrize("given", ["graded.py:score", "graded:score"])
@pytest.mark.parametrize("change", ["edited", "moved", "deleted"])
def test_a_later_process_gets_the_code_that_was_read_at_the_start(project, given, change):
    code = snapshot(given)
    if change == "deleted":
        shutil.rmtree(project)
    else:
        edit(*project.rglob("*.py"))
    if change == "moved":
        project.rename(project.with_name("elsewhere"))
    assert in_grandchild(code, lambda: find(given)()) == ["old"] * 6


def test_a_callable_is_unpickled_from_the_code_that_was_read(project, monkeypatch):
    (project / "by_reference.py").write_text("def score():\n    import lazy\n    return 'old', lazy.WORD")
    monkeypatch.syspath_prepend(project)
    from by_reference import score

    code = snapshot(score)
    edit(*project.glob("*.py"))
    assert in_grandchild(code, score) == ("old", "old")
    del sys.modules["by_reference"]


def test_a_link_that_is_pointed_elsewhere_changes_nothing(project):
    (link := project.parent / "current").symlink_to(project)
    code = snapshot(given := f"{link}/graded.py:score")
    link.unlink()
    link.symlink_to(other := shutil.copytree(project, project.with_name("other")))
    edit(*other.rglob("*.py"))
    assert in_grandchild(code, lambda: find(given)()) == ["old"] * 6


def test_the_next_run_gets_the_new_code_in_spite_of_stale_bytecode(project):
    for file in project.rglob("*.py"):
        py_compile.compile(file)
    edit(*project.rglob("*.py"))
    assert in_grandchild(snapshot("graded.py:score"), lambda: find("graded.py:score")()) == ["new"] * 6


def test_data_files_are_found_and_a_traceback_shows_the_lines_that_ran(project):
    def look():
        try:
            find("graded.py:fail")()
        except KeyError:
            return find("graded.py:table")(), traceback.format_exc()

    code = snapshot("graded.py:fail")
    (project / "graded.py").write_text("# something else\n" * 20)
    table, text = in_grandchild(code, look)
    assert table == "rows"
    assert f'File "{project}/graded.py", line 15, in fail\n    raise KeyError("old")' in text


@pytest.mark.parametrize("first_line", [b"\xef\xbb\xbf", b"# coding: latin-1 \xe9", b"#\n#\n# caf\xe9"])
def test_a_file_as_windows_saves_it_is_read_with_its_imports(project, first_line):
    (project / "saved.py").write_bytes(first_line + b"\r\nimport near\r\ndef score():\r\n\treturn near.WORD")
    code, before = snapshot("saved.py:score"), fingerprint("saved.py:score")
    edit(project / "near.py")
    assert in_grandchild(code, lambda: find("saved.py:score")()) == "old"
    assert fingerprint("saved.py:score") != before


def test_a_grader_imports_the_program_that_it_has_written_and_not_a_leftover(project):
    (project / "writer.py").write_text(
        "import pathlib\ndef score():\n    pathlib.Path('lazy.py').write_text('WORD = 42')\n"
        "    import lazy\n    return lazy.WORD"
    )
    assert in_grandchild(snapshot("writer.py:score"), lambda: find("writer.py:score")()) == 42


def test_a_module_that_is_reached_by_extending_the_path_is_read_too(project):
    (project.parent / "common").mkdir()
    (shared := project.parent / "common/far.py").write_text("WORD = 'old'")
    (project / "reaching.py").write_text(
        "import os, sys\nsys.path.append(os.path.dirname(__file__) + '/../common')\n"
        "import far\ndef score(): return far.WORD"
    )
    code = snapshot("reaching.py:score")
    edit(shared)
    assert in_grandchild(code, lambda: find("reaching.py:score")()) == "old"


@pytest.mark.parametrize("given", ["graded.py:score", "graded.py", "graded:score"])
def test_the_fingerprint_follows_what_the_code_imports_and_nothing_else(project, given, monkeypatch):
    seen = [fingerprint(given)]
    edit(project / "launch.py")
    monkeypatch.chdir(project := project.rename(project.with_name("elsewhere")))
    assert fingerprint(given) == seen[0]
    for name in ("graded.py", "near.py", "lazy.py", "parts/innermost.py", "loose/member.py"):
        edit(project / name)
        seen.append(fingerprint(given))
    assert len(set(seen)) == 6


def test_a_large_package_is_taken_for_a_library(project, monkeypatch):
    monkeypatch.setattr("tailrace.usercode.reading.MOST_BYTES", 1000)
    (project / "parts/large.py").write_text("#" * 1000)
    assert set(snapshot("graded:score").sources) == {
        project / name for name in ("graded.py", "near.py", "lazy.py", "loose/member.py")
    }


def test_a_built_in_has_no_fingerprint():
    assert read_code({"reward.function": ["numeric"], "algorithm.loss": ["ppo"], "tools.functions": []})[1] == {}


SCRIPT = """
import functools, logging, near, re
from tailrace.usercode.reading import read_code

STEPS, LIMIT, log = 10, 1, logging.getLogger("mine")
DIGITS = re.compile("[0-9]")

def helper(text):
    return text in {"a", "b", "c"} and near.WORD and DIGITS.match(text)

def score(solution_str, scale=2):
    log.info("scoring")
    return helper(solution_str) * LIMIT * scale

class Game:
    def __init__(self, turns=3):
        self.turns = turns
    def __call__(self):
        return self.turns

print(*read_code({"a": [score], "b": [functools.partial(score, scale=4)], "c": [Game], "d": [Game(5)]})[1].values())
"""


def test_a_callable_has_the_same_fingerprint_in_every_process_until_it_changes(project):
    def fingerprints(old="", new="", seed="1"):
        (project / "script.py").write_text(SCRIPT.replace(old, new))
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "script.py"], env=environment, text=True).split()

    def changed(*arguments):
        return "".join(
            key for key, *pair in zip("abcd", first, fingerprints(*arguments), strict=True) if len({*pair}) > 1
        )

    first = fingerprints()
    assert changed("STEPS, LIMIT, log = 10", "\n\nSTEPS, LIMIT, log = 20", "2") == ""
    assert changed("10, 1,", "10, 2,") == changed('"c"}', '"d"}') == changed("0-9", "1-9") == "ab"
    assert changed("scale=4", "scale=5") == "b"
    assert changed("turns=3", "turns=4") == "cd"
    assert changed("Game(5)", "Game(6)") == "d"
    edit(project / "near.py")
    assert changed() == "ab"
