"""Renewing model/ deletes only what the run wrote, and no kill leaves it absent or mixed."""

import itertools
import json
import os
from pathlib import Path

import pytest

from tailrace.rundir.export import ExportFolder
from tailrace.system.disk import checksum

MINE = {"README.md": "a model card", ".git/HEAD": "ref", "model.gguf": "small", "templates/mine.jinja": "mine"}


def files_of(step):
    shards = {f"model-{n:05d}.safetensors": f"weights {n} of step {step}" for n in range(3 - step % 2)}
    return {**shards, "config.json": "{}", "templates/tools.jinja": "ours"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def export(path, step):
    folder = ExportFolder(path)
    with folder.drafting() as draft:
        write(draft, files_of(step))
        folder.install(step, f"checkpoint {step}", {draft / name: checksum(draft / name) for name in files_of(step)})
    return folder


def content(path):
    found = {str(file.relative_to(path)): file.read_text() for file in path.rglob("*") if file.is_file()}
    return json.loads(found.pop("tailrace.json"))["step"], found


@pytest.fixture(params=["in one act", "by two renames"])
def swap(request, monkeypatch):
    if request.param == "by two renames":
        monkeypatch.setattr("tailrace.rundir.export.exchange", lambda *_: False)
    return request.param


def test_the_users_files_stay_and_the_old_weights_go(tmp_path, swap):
    export(path := tmp_path / "model", 0)
    write(path, MINE)
    folder = export(path, 1)
    assert content(path) == (1, files_of(1) | MINE)
    assert list(tmp_path.iterdir()) == [path]
    assert folder.holds("checkpoint 1") and not folder.holds("checkpoint 0")
    (path / "config.json").unlink()
    assert not folder.holds("checkpoint 1")


def test_an_edited_file_is_kept_beside_the_new_one(tmp_path, caplog):
    export(path := tmp_path / "model", 0)
    for step in (1, 2):
        write(path, {"config.json": f"edit {step}"})
        export(path, step)
    assert content(path) == (2, files_of(2) | {"config.json.yours-1": "edit 1", "config.json.yours-2": "edit 2"})
    assert "kept as config.json.yours-2" in caplog.text


def test_an_export_of_the_first_release_has_no_record(tmp_path):
    write(
        path := tmp_path / "model", {"model.safetensors": "old", "config.json": "a", "chat_template.jinja": "b", **MINE}
    )
    export(path, 1)
    assert content(path) == (1, files_of(1) | MINE | {"config.json.yours-1": "a", "chat_template.jinja.yours-1": "b"})


def test_a_link_to_another_disk_stays_a_link(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (path := tmp_path / "model").symlink_to(tmp_path / "elsewhere")
    for step in (0, 1):
        export(path, step)
    assert path.is_symlink() and content(tmp_path / "elsewhere") == (1, files_of(1))


def test_a_kill_at_any_point_leaves_one_whole_model_and_loses_nothing(tmp_path, swap):
    for point in itertools.count():
        export(path := tmp_path / str(point) / "model", 0)
        write(path, MINE)
        if not (child := os.fork()):
            calls = itertools.count()
            for name in ("rename", "replace", "unlink", "rmdir"):
                real = getattr(Path, name)
                setattr(Path, name, lambda *a, real=real, **k: os._exit(9) if next(calls) == point else real(*a, **k))  # noqa: B023
            try:
                export(path, 1)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if swap == "in one act":
            step, found = content(path)
            assert {name: text for name, text in found.items() if name not in MINE} == files_of(step)
        ExportFolder(path).recover()
        step, found = content(path)
        assert found == files_of(step) | MINE
        assert list(path.parent.iterdir()) == [path]
        if status != 9:
            break
    assert (status, step) == (0, 1) and point > 8
