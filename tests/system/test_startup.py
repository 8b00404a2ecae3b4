import gc
import json
import os
import subprocess
import sys

import pytest

from tailrace.system.collector import collector_paused
from tailrace.system.startup import cpu_environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

HEAVY = "import os, threading\nIMPORTER, FILE = os.getpid(), open(__file__)\n"
COMMAND = """
import json, os, pathlib, sys
from tailrace.system.child import Child
from tailrace.system.forks import ForkServer
from tailrace.system.startup import become_supervisor, restart_as_worker

def worker(connection):
    import heavy
    files = [os.path.realpath(path) for path in pathlib.Path("/proc/self/fd").iterdir()]
    connection.send({
        "importer": heavy.IMPORTER,
        "started with": pathlib.Path("/proc/self/environ").read_text(errors="replace"),
        "given": os.environ["GIVEN"],
        "own file": heavy.FILE.read(6),
        "files": [os.path.basename(file) for file in files],
        "input": sys.stdin.read(),
        "session": os.getsid(0),
    })

restart_as_worker()
print("once", file=sys.stdout)
server = ForkServer(["heavy"], {"GIVEN": "yes"})
become_supervisor()
child = Child(worker, server.start)
found = child.connection.recv()
child.kill()
server.close()
print(json.dumps([found, os.getpid(), os.getsid(0), dict(os.environ), sys.stdin.read()]))
"""


def command(folder, name="tailrace", heavy=HEAVY):
    """Return what its worker found, and then its own pid, session, variables and input."""
    (folder / name).write_text(COMMAND)
    (folder / "heavy.py").write_text(heavy)
    with (folder / "of the shell").open("w") as held:
        words = [sys.executable, folder / name, "train"]
        output = subprocess.check_output(words, input="typed", text=True, pass_fds=[held.fileno()], env=os.environ)
    once, found = output.splitlines()
    assert once == "once"
    return json.loads(found)


def test_the_command_imports_for_its_workers_and_they_inherit_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.perturb=0")
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    worker, pid, session, variables, typed = command(tmp_path)
    assert worker["importer"] == pid
    assert "GOMP_SPINCOUNT=30000" in worker["started with"]
    for tunable in ["glibc.malloc.perturb=0", *cpu_environment()["GLIBC_TUNABLES"].split(":")]:
        assert tunable in worker["started with"]
    assert (worker["given"], worker["own file"], worker["input"]) == ("yes", "import", "")
    assert "of the shell" not in worker["files"] and worker["session"] != session
    assert typed == "typed"
    variables.pop("LC_CTYPE", None)  # Python sets it where there is no locale
    assert variables == {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}


@pytest.mark.parametrize(
    ("name", "more"),
    [("program.py", ""), ("tailrace", "threading.Thread(target=threading.Event().wait, daemon=True).start()")],
    ids=["another program", "a thread"],
)
def test_any_other_process_is_not_forked(tmp_path, name, more):
    worker, pid, *_ = command(tmp_path, name, HEAVY + more)
    assert worker["importer"] != pid


@pytest.mark.parametrize("collecting", [True, False])
def test_the_collector_is_left_as_it_was_even_if_an_import_fails(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(ImportError), collector_paused():
            assert not gc.isenabled()
            raise ImportError
        assert gc.isenabled() == collecting
    finally:
        gc.enable()
