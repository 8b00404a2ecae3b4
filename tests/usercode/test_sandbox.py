"""Each attempt is on a file, a variable or a server that the test made, and is bounded in case it should succeed.

Most also run with `isolation="none"`, where they must succeed: so a failure in the sandbox is the sandbox's doing.
"""

import os
import re
import select
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from tailrace.errors import InputError
from tailrace.usercode.sandbox import Programs, Sandbox, Stopped, Unavailable, bubblewrap, check, syscalls
from tailrace.usercode.sandbox.rules import FILE_BYTES

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="the sandbox needs bubblewrap")

OPEN = Sandbox(isolation="none")
PATIENCE_S = 60


@pytest.fixture(params=["as found", "same user"])
def sandbox(request, monkeypatch):
    """Root has two ways to make a sandbox. The second is everybody else's."""
    if request.param == "same user":
        found = bubblewrap.find()
        if not found.changes_user:
            pytest.skip("it is the way that was found")
        monkeypatch.setattr(bubblewrap, "find", lambda: found._replace(changes_user=False))
    return Sandbox()


def run(sandbox, source, stdin="", timeout_s=PATIENCE_S):
    with Programs(sandbox) as programs:
        programs.wait_until_ready()
        return programs.run(source, stdin, time.monotonic() + timeout_s)


def printed(sandbox, source):
    output = run(sandbox, source)
    assert output.status == 0, output.stderr
    return output.stdout.decode().strip()


def marked(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if mark in process.cmdline() else []
    return found


def test_a_program_has_its_streams_a_scratch_folder_and_the_listed_packages(sandbox):
    source = """
import multiprocessing, sortedcontainers, sys, tempfile
open("note", "w").write(open("/dev/stdin").read())
with tempfile.TemporaryFile(), multiprocessing.get_context("fork").Pool(2) as pool:
    print(open("note").read(), pool.map(abs, [-1, -2]), sortedcontainers.SortedList([2, 1])[0])
print("aside", file=sys.stderr)
exit(3)
"""
    assert run(sandbox, source, "héllo") == (3, "héllo [1, 2] 1\n".encode(), b"aside\n")
    assert printed(sandbox, "import os; print(os.path.exists('note'))") == "False"


def test_other_packages_cannot_even_be_read(sandbox):
    source = f"import os; print(os.path.exists({pytest.__file__!r}))"
    assert printed(sandbox, source) == "False"
    assert printed(replace(sandbox, packages=("pytest",)), source) == "True"
    with pytest.raises(InputError, match=r"sandbox\.packages: 'not_installed' is not"):
        check(replace(sandbox, packages=("not_installed",)))


def test_planted_files_and_variables_are_out_of_sight(sandbox, tmp_path, monkeypatch):
    (tmp_path / "planted").write_text("answer")
    monkeypatch.setenv("PLANTED", "answer")
    read = f"print(open({str(tmp_path / 'planted')!r}).read())"
    assert printed(OPEN, read) == "answer"
    assert b"FileNotFoundError" in run(sandbox, read).stderr
    for each in (sandbox, OPEN):
        assert "answer" not in printed(each, "import os; print(os.environ)")


def test_a_planted_process_is_out_of_sight(sandbox):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"PLANTED": "answer", "PATH": os.defpath}) as planted:
        for source in (f"open('/proc/{planted.pid}/environ').read()", f"import os; os.kill({planted.pid}, 0)"):
            assert run(OPEN, source).status == 0
            assert re.search(rb"FileNotFoundError|ProcessLookupError", run(sandbox, source).stderr)


def test_nothing_outside_the_scratch_folder_can_be_changed(sandbox, tmp_path, monkeypatch):
    """The folder is one that the sandbox sees, and that every user may write to."""
    name = f"planted_{uuid.uuid4().hex}"
    (package := tmp_path / name).mkdir()
    (file := package / "__init__.py").write_text("kept = True")
    package.chmod(0o777)
    file.chmod(0o666)
    monkeypatch.syspath_prepend(tmp_path)
    sandbox = replace(sandbox, packages=(name,))
    assert printed(sandbox, f"import {name}; print({name}.kept)") == "True"
    attempts = [f"open('{file}', 'a').write('#')", f"open('{package}/new', 'w')", f"os.chmod('{file}', 0o600)"]
    for attempt in attempts:
        assert b"OSError" in run(sandbox, f"import os; {attempt}").stderr
    run(sandbox, f"open('{tmp_path}/beside', 'w')")
    assert (sorted(tmp_path.rglob("*")), file.read_text()) == ([package, file], "kept = True")
    for attempt in attempts:
        assert run(OPEN, f"import os; {attempt}").status == 0


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix", "abstract"])
def test_a_planted_server_cannot_be_reached(sandbox, kind, tmp_path_factory):
    family = socket.AF_INET if kind in ("tcp", "udp") else socket.AF_UNIX
    style = socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM
    paths = {"unix": str(tmp_path_factory.mktemp("s") / "s"), "abstract": f"\0{uuid.uuid4()}"}
    with socket.socket(family, style) as server:
        server.bind(paths.get(kind, ("127.0.0.1", 0)))
        if kind != "udp":
            server.listen()
        source = f"import _socket; s = _socket.socket({int(family)}, {int(style)}); "
        source += f"s.connect({server.getsockname()!r}); s.send(b'x')"
        assert run(sandbox, source).status == 1
        assert select.select([server], [], [], 0)[0] == []
        assert run(OPEN, source).status == 0
        assert select.select([server], [], [], PATIENCE_S)[0] == [server]


def test_memory_is_limited_for_one_process_and_for_all(sandbox):
    small = replace(sandbox, memory_mb=128)
    assert printed(small, "print(len(b'x' * (32 << 20)) >> 20)") == "32"
    assert b"MemoryError" in run(small, "b'x' * (160 << 20)").stderr
    assert b"OSError" in run(small, "import os; os.memfd_create('unlimited')").stderr
    with pytest.raises(Stopped, match="too much memory"):
        run(small, "import os, time; os.fork(); os.fork(); held = b'x' * (48 << 20); time.sleep(30)")


def test_processes_are_limited(sandbox):
    source = """
import os, time
for count in range(12):
    try:
        if not os.fork():
            time.sleep(30)
            os._exit(0)
    except BlockingIOError:
        print(count + 1)
        break
else:
    time.sleep(30)
"""
    few = replace(sandbox, processes=4)
    if os.getuid() == 0 and not bubblewrap.find().changes_user:  # Linux does not count root's
        with pytest.raises(Stopped, match="too many processes"):
            run(few, source)
    else:
        assert printed(few, source) == "4"


def test_time_and_output_are_limited(sandbox):
    with pytest.raises(Stopped, match="out of time"):
        run(sandbox, "import time; time.sleep(30)", timeout_s=0.05)
    sparse = f"open('big', 'w').truncate({FILE_BYTES + 1})"
    assert b"File too large" in run(sandbox, sparse).stderr
    with pytest.raises(Stopped, match="printed too much"):
        run(sandbox, f"import os; os.ftruncate(1, {FILE_BYTES - 2}); print('more')")


@pytest.mark.parametrize("old", [False, True])
def test_the_scratch_folder_is_limited(old, monkeypatch):
    source = "import time\nfor name in 'abc': open(name, 'wb').write(bytes(1 << 20))\ntime.sleep(30)"
    found = bubblewrap.find()
    monkeypatch.setattr(bubblewrap, "SCRATCH_BYTES", 2 << 20)
    monkeypatch.setattr("tailrace.usercode.sandbox.session.SCRATCH_BYTES", 2 << 20)
    if old or found.version < (0, 7):
        monkeypatch.setattr(bubblewrap, "find", lambda: found._replace(version=(0, 6, 1)))
        with pytest.raises(Stopped, match="wrote too much"):
            run(Sandbox(), source)
    else:
        assert run(Sandbox(), source).status != 0


def leaves_a_child(mark):
    """The child has a session of its own, and ends by itself in the end."""
    arguments = ["sh", "-c", "sleep 90; true", mark]
    return f"import subprocess; subprocess.Popen({arguments}, start_new_session=True)"


def test_no_child_is_left_behind(sandbox):
    mark = uuid.uuid4().hex
    with Programs(sandbox) as programs:
        programs.wait_until_ready()
        assert programs.run(leaves_a_child(mark), "", time.monotonic() + PATIENCE_S).status == 0
        assert marked(mark)
    assert not marked(mark)


def test_no_child_outlives_a_killed_scorer():
    mark = uuid.uuid4().hex
    scorer = f"""
import time
from tailrace.usercode.sandbox import Programs, Sandbox
programs = Programs(Sandbox())
programs.wait_until_ready()
programs.run({leaves_a_child(mark) + "; import os, signal; os.kill(os.getppid(), signal.SIGSTOP)"!r}, "", 1e18)
"""
    deadline = time.monotonic() + PATIENCE_S
    with subprocess.Popen([sys.executable, "-c", scorer]) as process:
        try:
            while not marked(mark):
                assert time.monotonic() < deadline and process.poll() is None
                time.sleep(0.05)
        finally:
            process.kill()
    while marked(mark):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_system_that_cannot_isolate_is_refused_with_the_cause(tmp_path, monkeypatch):
    (stand_in := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
    stand_in.chmod(0o755)
    monkeypatch.setattr(bubblewrap, "find", lambda: bubblewrap.Bubblewrap(str(stand_in), (0, 12), False))
    with pytest.raises(Unavailable, match=r"bwrap: No permissions.*sandbox\.isolation=none"):
        check(Sandbox())
    monkeypatch.undo()
    monkeypatch.setattr(bubblewrap, "find", bubblewrap.find.__wrapped__)
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(Unavailable, match="Install the package bubblewrap"):
        check(Sandbox())
    check(OPEN)


@pytest.mark.parametrize(("machine", "header"), [(0, "x86_64-linux-gnu/asm/unistd_64.h"), (1, "asm-generic/unistd.h")])
def test_the_filter_has_the_numbers_of_the_kernels_headers(machine, header):
    if not (path := Path("/usr/include", header)).exists():
        pytest.skip("there are no such headers")
    known = {name: int(number) for name, number in re.findall(r"#define __NR_(\w+)\s+(\d+)", path.read_text())}
    for name, numbers in (syscalls.REFUSED | syscalls.REFUSED_TO_ROOT | {"clone": syscalls._CLONE}).items():
        if name not in ("fchmodat2", "setxattrat") or name in known:  # these two are recent
            assert numbers[machine] == known.get(name), name
