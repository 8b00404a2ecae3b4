import os
import subprocess
import sys

import pytest
import torch

from tailrace.kernels import build


def test_a_build_is_kept_and_is_for_one_set_of_instructions(tmp_path, monkeypatch):
    (compiler := tmp_path / "compiler.py").write_text("import sys; open(sys.argv[-1], 'w').write(str(sys.argv))")
    monkeypatch.setenv("CXX", f"{sys.executable} {compiler}")
    plain, wide = build.build("", tmp_path), build.build("-mavx2", tmp_path)
    assert ["-mavx2" in file.read_text() for file in (plain, wide)] == [False, True]
    compiler.unlink()
    assert build.build("-mavx2", tmp_path) == wide


@pytest.fixture
def temp(tmp_path, monkeypatch):
    """The temporary folder, on a machine whose kernels are one small function."""
    for name in ("temp", "cpp"):
        (tmp_path / name).mkdir()
    (tmp_path / "cpp/exports.cpp").write_text('extern "C" [[gnu::visibility("default")]] int seven() { return 7; }')
    monkeypatch.setattr(build, "_SOURCES", tmp_path / "cpp")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "temp"


def test_the_users_cache_comes_first(temp, tmp_path):
    assert build.load("").seven() == 7
    assert len(list(tmp_path.glob("cache/tailrace/*.so"))) == 1 and not list(temp.iterdir())


def test_with_a_read_only_home_the_kernels_are_built_once_in_a_private_folder(temp, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", "/proc")  # which not even root can write to
    assert build.library.__wrapped__().seven() == 7
    monkeypatch.setattr("subprocess.run", None)
    assert build.library.__wrapped__().seven() == 7
    assert [folder.stat().st_mode & 0o777 for folder in temp.iterdir()] == [0o700]


@pytest.mark.parametrize("fault", ["open to all", "another's"])
def test_a_library_that_another_user_could_have_left_is_not_loaded(temp, tmp_path, fault):
    if fault == "another's" and os.getuid() != 0:
        pytest.skip("only root can give a folder away")
    (tmp_path / "cpp/other.cpp").write_text('extern "C" int seven() { return 13; }')
    for folder in (tmp_path / "cache/tailrace", temp / f"tailrace-cache-{os.getuid()}-0"):
        folder.mkdir(parents=True)
        subprocess.run(["g++", "-shared", tmp_path / "cpp/other.cpp", "-o", build.build("", folder)], check=True)
        if fault == "open to all":
            folder.chmod(0o777)
        else:
            try:
                os.chown(folder, 4321, 4321)
            except OSError:
                pytest.skip("this user namespace has only one user")
    assert build.load("").seven() == 7


def test_without_a_compiler_there_is_a_warning_and_no_library(temp, monkeypatch, caplog):
    monkeypatch.setenv("CXX", str(temp / "absent"))
    assert build.library.__wrapped__() is None
    assert "the CPU kernels need g++ 10 or later" in caplog.text


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="this CPU has no AVX2")
def test_a_host_with_only_avx2_samples_and_trains_in_float32():
    """Torch's own kernels are held to the same instructions."""
    program = "from tailrace.doctor import *; examine('cpu', 200, print, [c for c in CHECKS if 'model:' in c.function])"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    said = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True).stdout
    assert "All is well" in said and "in float32" in said
    assert "compiled with" in said and "avx512" not in said and "bfloat16" not in said
