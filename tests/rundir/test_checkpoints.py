import errno
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace import InputError
from tailrace.config import load_settings
from tailrace.config.settings import Settings
from tailrace.run.checks import identify
from tailrace.rundir.checkpoints import Checkpoints, Manifest
from tailrace.rundir.directory import RunDirectory
from tailrace.rundir.ledger import Entry
from tailrace.rundir.resuming import SettingChange
from tailrace.system.disk import checksum


def save(checkpoints, step, keep=1, error=None):
    with checkpoints.saving(Manifest(identity={}, step=step), "seed: 0", keep) as draft:
        save_file({"step": torch.tensor(step)}, file := draft.folder / "weights.safetensors")
        draft.checksums[file.name] = checksum(file)
        if error:
            raise error


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_newest_are_kept(tmp_path):
    for step in (9, 10, 1_000_000):
        save(Checkpoints(tmp_path), step, keep=2)
    assert names(tmp_path) == ["step-000010", "step-1000000"]
    assert Checkpoints(tmp_path).latest().step == 1_000_000


def test_a_full_disk_leaves_the_only_checkpoint_whole(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 1)
    with pytest.raises(OSError, match="No space"):
        save(checkpoints, 2, error=OSError(errno.ENOSPC, "No space left on device"))
    assert names(tmp_path) == ["step-000001"]
    assert load_file(checkpoints.folder(checkpoints.latest().step) / "weights.safetensors") == {"step": 1}


def test_a_save_that_never_ended_is_ignored_and_then_removed(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 1)
    killed = checkpoints.saving(Manifest(identity={}, step=2), "", keep=1)
    (killed.__enter__().folder / "weights.safetensors").write_text("half")
    assert checkpoints.latest().step == 1
    save(checkpoints, 3)
    assert names(tmp_path) == ["step-000003"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"format": 2}', "has format 2"),
        ("run.json", "", "is damaged"),
        ("checkpoints/step-000001/manifest.json", '{"format": 2}', "has format 2"),
        ("checkpoints/step-000001/manifest.json", '{"form', "is damaged"),
        ("checkpoints/step-000001/weights.safetensors", "half", "is damaged"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, content, message):
    with RunDirectory(str(tmp_path)) as directory:
        save(directory.checkpoints, 1)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name} {message}"), RunDirectory(str(tmp_path)) as directory:
        directory.go_back_to(directory.checkpoints.latest())


def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(tmp_path, caplog):
    checkpoints = Checkpoints(tmp_path)
    for step in (1, 2):
        save(checkpoints, step, keep=2)
    file = checkpoints.folder(2) / "weights.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")  # one bit of one value
    assert checkpoints.latest().step == 1
    assert f"{file} is damaged (its checksum is wrong). Going back to step 1." in caplog.text
    save(checkpoints, 2, keep=2)
    assert (checkpoints.latest().step, names(tmp_path)) == (2, ["step-000001", "step-000002", "step-000002.damaged"])


def test_a_changed_digit_in_a_manifest_is_damage(tmp_path):
    save(checkpoints := Checkpoints(tmp_path), 1)
    file = checkpoints.folder(1) / "manifest.json"
    file.write_text(file.read_text().replace('"ledger_bytes":0', '"ledger_bytes":8'))
    with pytest.raises(InputError, match=r"checksum is wrong.*No checkpoint is whole"):
        checkpoints.latest()


def test_a_model_that_differs_only_far_into_its_file_is_another_model(tmp_path):
    class Prompts(list):
        fingerprint = ""

    found = []
    for last in (0, 1):
        save_file({"a": torch.zeros(9 << 20), "b": torch.full((1 << 16,), float(last))}, tmp_path / "model.safetensors")
        found.append(identify(Settings(), tmp_path, Prompts())["model.path"])
    (tmp_path / "config.json").write_text("{}")
    assert len({*found, identify(Settings(), tmp_path, Prompts())["model.path"]}) == 3


def test_weights_for_a_validation_go_when_it_has_finished_and_the_checkpoint_stays_whole(tmp_path, caplog):
    checkpoints = Checkpoints(tmp_path)
    for version in (1, 2):
        with checkpoints.keeping(version) as file:
            save_file({"version": torch.tensor(version)}, file)
            file.with_name(".tmp").touch()  # of a trainer that died at the same job
    with checkpoints.saving(Manifest(identity={}, step=2, unvalidated=[1, 2]), "", keep=1):
        checkpoints.drop_validated(pending=[2])
    assert names(tmp_path) == ["step-000002", "unvalidated-000002.safetensors"]
    assert checkpoints.latest().step == 2
    assert (checkpoints.can_validate(1), checkpoints.can_validate(2)) == (False, True)
    assert "Step 1 gets no validation" in caplog.text


def test_making_way_for_a_newer_checkpoint_deletes_only_what_the_run_wrote(tmp_path):
    save(checkpoints := Checkpoints(tmp_path), 1)
    (checkpoints.folder(1) / "notes.txt").write_text("mine")
    for name in ("best.partial", "step-1", "step-000001-best"):
        (tmp_path / name).mkdir()
    (tmp_path / "unvalidated-best.safetensors").touch()
    save(checkpoints, 2)
    checkpoints.drop_validated([])
    kept = ["best.partial", "step-000001-best", "step-000001.yours", "step-000002", "step-1"]
    assert names(tmp_path) == [*kept, "unvalidated-best.safetensors"]
    assert names(tmp_path / "step-000001.yours") == ["notes.txt"]


def test_stray_weights_in_a_checkpoint_are_not_loaded_with_it(tmp_path):
    save(checkpoints := Checkpoints(tmp_path), 1)
    save_file({"step": torch.tensor(7)}, checkpoints.folder(1) / "converted.safetensors")
    with pytest.raises(InputError, match=r"converted\.safetensors is not part of that checkpoint"):
        checkpoints.latest()


def test_damaged_lines_stop_no_resume_and_spoil_no_later_line(tmp_path, caplog):
    with RunDirectory(str(tmp_path)) as directory:
        directory.write_settings(Settings())
        directory.add_step({"step": 1}, [Entry(0, 0, "trained", 1), Entry(1, 0, "trained", 1)])
        manifest = Manifest(identity={}, step=1, ledger_bytes=directory.flush())
        os.truncate(tmp_path / "ledger.jsonl", manifest.ledger_bytes - 9)
        (tmp_path / "metrics.jsonl").write_bytes(b'{"ste\n\xff\x00\n{}\n{"step": 1}\n')
        directory.go_back_to(manifest)
        directory.add_step({"step": 2}, [Entry(2, 0, "trained", 2)])
    assert [entry.row for entry in directory.ledger()] == [0, 2]
    assert directory.metrics() == [{"step": 1}, {"step": 2}]
    assert "lacks some groups" in caplog.text and "line 1 of" in caplog.text


def test_logs_are_cut_back_to_the_checkpoint_even_with_a_torn_line(tmp_path):
    with RunDirectory(str(tmp_path)) as directory:
        directory.go_back_to(Manifest(identity={}))
        directory.write_settings(Settings())
        directory.add_metrics({"step": 1})
        directory.add_to_ledger([Entry(0, 0, "trained", 1)])
        manifest = Manifest(identity={}, step=1, ledger_bytes=directory.flush())
        directory.add_metrics({"step": 2})
        directory.amend_metrics(0, {"val/score": 0.5})
        directory.add_to_ledger([Entry(1, 0, "trained", 2)])
        for name in ("metrics.jsonl", "ledger.jsonl", "samples/step-000001.jsonl", "samples/val-000002.jsonl"):
            with (tmp_path / name).open("a") as file:
                file.write('{"ste')
        for name in ("notes-7.jsonl", "step-000009-best.jsonl"):
            (directory.samples / name).write_text("mine")
        directory.go_back_to(manifest)
        assert directory.metrics() == [{"step": 0, "time_s": 0, "val/score": 0.5}, {"step": 1}]
    assert len((tmp_path / "ledger.jsonl").read_text().splitlines()) == 1
    assert names(tmp_path / "samples") == ["notes-7.jsonl", "step-000001.jsonl", "step-000009-best.jsonl"]


def test_someone_elses_files_are_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"would overwrite its config\.yaml"), RunDirectory(str(tmp_path)):
        pass
    assert names(tmp_path) == ["config.yaml"]


def test_settings_that_only_lost_steps_had_are_lost_with_them(tmp_path):
    with RunDirectory(str(tmp_path)) as directory:
        save(directory.checkpoints, 1)
        directory.write_settings(Settings(seed=7), [SettingChange(2, "seed", 0, 7)])
        directory.go_back_to(directory.checkpoints.latest())
    assert (load_settings(directory.settings_file).seed, directory.setting_changes()) == (0, [])
