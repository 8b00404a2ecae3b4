"""What a worker finds on a node that has other files than the driver's machine."""

import dataclasses
import pickle
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

from tailrace.config import load_settings
from tailrace.config.settings import Settings
from tailrace.errors import InputError
from tailrace.run.fleet.ray.arrival import arrive
from tailrace.run.plan import Plan
from tailrace.system.child import Child
from tailrace.usercode import find
from tailrace.usercode.reading import read_code
from tailrace.usercode.snapshot import Snapshot


@pytest.fixture
def project(tmp_path, monkeypatch):
    files = {
        "my reward.py": "import shipped_parts.deep.numbers as numbers\ndef score(): return numbers.SEVEN",
        "shipped_parts/__init__.py": "",
        "shipped_parts/deep/numbers.py": "SEVEN = 7",
        "shipped_loss.py": "def loss(): return 8\ndef place(): return __file__",
        "data/inner/ignored.py": "",
        ".venv/ignored.py": "",
    }
    for name, text in files.items():
        (file := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path / "project"


def on_node(code, *given):
    """What each function returns in a process of a worker that has arrived with this code."""

    def call(supervisor):
        supervisor.send([find(each)() for each in given])

    def worker(plan, connection):
        arrive("reward", "10.0.0.2", code, plan)
        scorer = Child(call)
        connection.send(scorer.connection.recv())

    child = Child(partial(worker, pickle.dumps(Plan(Settings(), Path()))))
    try:
        return child.connection.recv()
    finally:
        child.kill()


def test_files_and_modules_reach_a_node_that_lacks_them_with_all_that_they_import(project, monkeypatch):
    given = ["my reward.py:score", "shipped_loss:loss", "shipped_loss:place"]
    code, _ = read_code({"reward.function": given})
    assert len(code.sources) == 4
    assert on_node(code, *given) == [7, 8, f"{project}/shipped_loss.py"]
    monkeypatch.chdir(project.parent)
    shutil.rmtree(project)
    for _ in range(2):
        *values, place = on_node(code, *given)
        assert values == [7, 8]
        assert Path(place).is_file() and Path(place).is_relative_to(project.parent / ".cache/tailrace/code")


@pytest.mark.parametrize("module", ["shipped_loss.py", "shipped_loss"])
def test_a_node_with_an_older_file_does_not_use_it(project, module):
    code, _ = read_code({"algorithm.loss": (given := [f"{module}:loss", f"{module}:place"])})
    project.rename(project.with_name("on the driver"))
    project.mkdir()
    (project / "shipped_loss.py").write_text("def loss(): return 0")
    sys.path.insert(0, str(project))
    loss, place = on_node(code, *given)
    assert loss == 8 and "return 8" in Path(place).read_text()


def test_a_shared_folder_that_was_edited_keeps_its_place_and_so_its_data(project):
    code, _ = read_code({"algorithm.loss": (given := ["shipped_loss.py:loss", "shipped_loss.py:place"])})
    (project / "shipped_loss.py").write_text("def loss(): return 0")
    assert on_node(code, *given) == [8, f"{project}/shipped_loss.py"]


def test_installed_code_stays_behind_and_so_do_too_many_neighbours(project, monkeypatch):
    assert read_code({"reward.function": ["numeric", "torch:abs", shutil.which]})[0].sources == {}
    monkeypatch.setattr("tailrace.usercode.reading.MOST_BYTES", 50)
    code, _ = read_code({"reward.function": ["my reward.py"]})
    needed = {"my reward.py", "shipped_parts/__init__.py", "shipped_parts/deep/numbers.py"}
    assert set(code.sources) == {project / name for name in needed}


def test_what_must_be_on_shared_storage_is_named(tiny_model, tmp_path, monkeypatch):
    def arriving(*words, role="rollout", **changes):
        plan = dataclasses.replace(Plan(load_settings(*words), tiny_model()), **changes)
        return arrive(role, "10.0.0.2", Snapshot(), pickle.dumps(plan))

    absent = tmp_path / "absent"
    assert arriving(f"data.val={absent}").model_folder == tiny_model()
    assert arriving(role="storage", mark=absent).mark == absent
    for key, words, changes in [
        ("run_dir", [], {"mark": absent}),
        ("model.path", [], {"model_folder": absent}),
        ("distill.teacher", ["distill=t"], {"teachers": (absent,)}),
    ]:
        with pytest.raises(InputError, match=f"{key} must be on storage that all nodes share, but node 10.0.0.2"):
            arriving(*words, **changes)
    monkeypatch.setattr("tailrace.model.files.fetch_model", lambda name, revision, **_: tmp_path / name / revision)
    fetched = arriving("model=a/b", hub_models={"a/b": ["config.json"]}, model_folder=absent / "commit")
    assert fetched.model_folder == tmp_path / "a/b/commit"
    assert arriving("model=a/b", hub_models={"a/b": ["config.json"]}).model_folder == tiny_model()
