import multiprocessing
import os
import pty
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest

from tailrace.system.child import Child, limit_waits, new_interpreter
from tailrace.system.forks import ForkServer

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to the keeper")


def assert_ends(pid):
    deadline = time.monotonic() + 30
    try:
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, f"process {pid} is still running"
            time.sleep(0.02)
    except psutil.NoSuchProcess:
        pass


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_stuck(pid):
    return (
        psutil.Process(pid).status() == psutil.STATUS_STOPPED or "nanosleep" in Path(f"/proc/{pid}/wchan").read_text()
    )


def ending(child):
    assert child.connection.poll(30)
    with pytest.raises(EOFError):
        child.connection.recv_bytes()
    return child.kill()


def test_a_closure_runs_with_its_environment_and_the_parents_path(tmp_path, monkeypatch):
    (tmp_path / "greeting.py").write_text("WORD = 'hello'")
    monkeypatch.syspath_prepend(tmp_path)
    mark = "!"

    def target(connection):
        import greeting

        connection.send_bytes(f"{greeting.WORD} {os.environ['WHO']}{mark}".encode() + connection.recv_bytes())

    child = Child(target, partial(new_interpreter, env={"WHO": "world"}))
    child.connection.send_bytes(b"?")
    assert child.connection.recv_bytes() == b"hello world!?"
    assert ending(child) == "exited with status 0"


def test_a_failure_ends_the_child_although_it_has_threads(capfd):
    def target(connection):
        threading.Thread(target=time.sleep, args=(600,)).start()
        raise KeyError("lost")

    assert ending(Child(target)) == "exited with status 1"
    assert "KeyError: 'lost'" in capfd.readouterr().err


def test_kill_ends_the_group_keeps_the_output_and_can_be_repeated(capfd):
    def target(connection):
        print("last words")
        connection.send_bytes(b"%d" % subprocess.Popen(["sleep", "600"]).pid)
        time.sleep(600)

    descriptors = psutil.Process().num_fds()
    child = Child(target)
    grandchild = int(child.connection.recv_bytes())
    assert child.kill() == child.kill() == "was killed by SIGKILL"
    assert_ends(grandchild)
    assert capfd.readouterr().out == "last words\n"
    assert psutil.Process().num_fds() <= descriptors


def test_stopping_is_left_to_the_parent():
    def target(connection):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            os.kill(os.getppid(), number)
            os.kill(os.getpid(), number)
        connection.send_bytes(b"alive")

    child = Child(target)
    assert child.connection.recv_bytes() == b"alive"
    assert ending(child) == "exited with status 0"


def test_stopping_is_left_to_the_parent_from_the_first_moment():
    before = set(psutil.Process().children())
    child = Child(lambda connection: connection.send(subprocess.run("kill -TERM $$", shell=True).returncode))
    (keeper,) = set(psutil.Process().children()) - before
    keeper.send_signal(signal.SIGHUP)
    assert child.connection.recv() == -signal.SIGTERM  # what it runs is not immune
    assert ending(child) == "exited with status 0"


def test_a_fork_can_be_terminated_and_does_not_hide_a_crash():
    def target(connection):
        context = multiprocessing.get_context("fork")
        started = context.Barrier(3)
        forks = [context.Process(target=lambda: (started.wait(), time.sleep(600))) for _ in range(2)]
        for fork in forks:
            fork.start()
        started.wait()
        forks[0].terminate()
        forks[0].join(30)
        connection.send_bytes(str(forks[0].exitcode).encode())
        os._exit(3)

    child = Child(target)
    assert child.connection.recv_bytes() == b"-15"
    assert ending(child) == "exited with status 3"


PARENT = """
import os, signal, subprocess, time
from tailrace.system.child import Child, limit_waits, new_interpreter

def target(connection):
    connection.send_bytes(b"%d %d" % (os.getpid(), subprocess.Popen(["sleep", "600"]).pid))
    {stuck}

child = Child(target)
print(child.connection.recv_bytes().decode(), flush=True)
time.sleep(600)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a child must be able to run in order to end itself")
@pytest.mark.parametrize("stuck", ["import ctypes; ctypes.PyDLL(None).sleep(600)", "os.killpg(0, signal.SIGSTOP)"])
def test_nothing_outlives_a_killed_parent(stuck):
    with subprocess.Popen([sys.executable, "-c", PARENT.format(stuck=stuck)], stdout=subprocess.PIPE) as parent:
        child, grandchild = map(int, parent.stdout.readline().split())
        until(lambda: is_stuck(child))
        parent.kill()
    assert_ends(child)
    assert_ends(grandchild)


def test_half_a_message_does_not_hold_the_reader_for_ever():
    child = Child(lambda connection: (os.write(connection.fileno(), b"\0\0\1\0half"), time.sleep(600)))
    assert child.connection.poll(120)
    limit_waits(child.connection, socket.SO_RCVTIMEO, 0.05)
    with pytest.raises(OSError):
        child.connection.recv_bytes()
    child.kill()


def test_sending_to_a_frozen_child_neither_waits_nor_loses_the_order():
    def echo(connection):
        while True:
            connection.send_bytes(connection.recv_bytes()[:1])

    child, before = Child(echo), set(threading.enumerate())
    os.kill(child.pid, signal.SIGSTOP)
    for letter in (b"a", b"b", b"c"):
        child.send(letter * 2**23)
    os.kill(child.pid, signal.SIGCONT)
    assert [child.connection.recv_bytes() for _ in range(3)] == [b"a", b"b", b"c"]
    os.kill(child.pid, signal.SIGSTOP)
    child.send(bytes(2**23))
    assert child.kill() == "was killed by SIGKILL"
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("child-writer")]


ESCAPE = """
import subprocess
own_session = subprocess.Popen(["sleep", "600"], start_new_session=True, env={}).pid
orphan = int(subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True))
nested = subprocess.Popen("setsid sleep 600 & echo $!; wait", shell=True, stdout=-1, start_new_session=True)
escaped = [own_session, orphan, nested.pid, int(nested.stdout.readline())]
"""


@pytest.fixture(params=["new interpreter", "fork"])
def start(request):
    if request.param == "new interpreter":
        yield new_interpreter
    else:
        with closing(ForkServer([], {})) as server:
            yield server.start


def escaping(start):
    """A child that exits when it is told to, and the processes that have left its group."""
    script = ESCAPE + "connection.send(escaped); connection.recv(); import os; os._exit(3)"
    child = Child(lambda connection: exec(script, {"connection": connection}), start)
    return child, child.connection.recv()


@linux
@pytest.mark.parametrize("end", ["kill", "crash", "kill with the keeper stopped"])
def test_what_has_left_the_group_ends_with_the_child_and_nothing_else_does(start, end):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as bystander:
        (child, escaped), (sibling, spared) = escaping(start), escaping(start)
        if end == "crash":
            child.connection.send(None)
            assert ending(child) == "exited with status 3"
        else:
            if end != "kill":
                psutil.Process(child.pid).parent().suspend()
            assert child.kill() == "was killed by SIGKILL"
        assert not any(map(psutil.pid_exists, escaped))
        assert bystander.poll() is None and all(map(psutil.pid_exists, spared))
        sibling.kill()


@linux
@pytest.mark.parametrize("start", ["new_interpreter", "ForkServer([], {}).start"])
def test_what_has_left_the_group_ends_with_a_killed_run(start, tmp_path):
    script = f"""if True:
        import os, time
        from tailrace.system.child import Child, limit_waits, new_interpreter, remove_at_end
        from tailrace.system.forks import ForkServer

        def scorer(connection):
            exec({ESCAPE!r} + "print(*escaped, os.getpid(), os.getppid())", {{"os": os}})
            time.sleep(600)

        def worker(connection):
            remove_at_end("{tmp_path}/own*")
            child = Child(scorer)
            child.connection.recv()

        start = {start}
        child = Child(worker, start)
        child.connection.recv()
    """
    (tmp_path / "own folder/inner").mkdir(parents=True)
    for name in ("own file", "other file"):
        (tmp_path / name).touch()
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as run:
        pids = list(map(int, run.stdout.readline().split()))
        descendants = [process.pid for process in psutil.Process(run.pid).children(recursive=True)]
        run.kill()
    assert len(pids) == 6 and set(pids) < set(descendants)
    for pid in descendants:
        assert_ends(pid)
    assert [path.name for path in tmp_path.iterdir()] == ["other file"]


@linux
def test_orphans_are_reaped_while_the_child_lives_and_its_own_statuses_stay_its_own():
    def target(connection):
        own = subprocess.Popen("exit 7", shell=True)
        connection.send(int(subprocess.check_output("true & echo $!", shell=True)))
        connection.recv()
        connection.send(own.wait())

    child = Child(target)
    orphan = child.connection.recv()
    until(lambda: not psutil.pid_exists(orphan))
    child.connection.send(None)
    assert child.connection.recv() == 7
    child.kill()


@linux
def test_a_child_whose_keeper_is_killed_goes_on_and_can_be_killed(start):
    child = Child(lambda connection: [connection.send(connection.recv()) for _ in range(2)], start)
    (keeper := psutil.Process(child.pid).parent()).kill()
    assert_ends(keeper.pid)
    child.connection.send("alive")
    assert child.connection.recv() == "alive"
    os.kill(child.pid, signal.SIGSTOP)
    assert child.kill() == "ended"
    assert_ends(child.pid)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("when", ["importing", "serving"])
def test_the_fork_server_is_replaced_and_its_workers_do_not_need_it(fault, when, tmp_path, monkeypatch, caplog):
    def worker():
        child = Child(lambda link: (link.send("gated" in sys.modules), os._exit(link.recv())), server.start)
        return child, child.connection.recv()

    (gate := tmp_path / "gate").touch()
    (tmp_path / "gated.py").write_text(f"import os, time\nwhile os.path.exists('{gate}'): time.sleep(0.01)")
    monkeypatch.syspath_prepend(tmp_path)
    with closing(ForkServer(["gated"], {})) as server:
        if when == "serving":
            gate.unlink()
            (exiting, forked), (killed, _) = worker(), worker()
            assert forked
            gate.touch()
        os.kill(old := server.pid, fault)
        until(lambda: psutil.Process(old).status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
        if fault == signal.SIGKILL:
            until(server.is_ready)
        stopgap, forked = worker()  # which does not wait for the new server, held at the gate
        assert not forked and server.pid != old and not psutil.pid_exists(old)
        assert ("froze" if fault == signal.SIGSTOP else "was killed by SIGKILL") in caplog.text
        gate.unlink()
        until(server.is_ready)
        later, forked = worker()
        assert forked
        assert stopgap.kill() == later.kill() == "was killed by SIGKILL"
        if when == "serving":
            exiting.connection.send(5)
            assert (ending(exiting), killed.kill()) == ("exited with status 5", "was killed by SIGKILL")
            assert not psutil.pid_exists(killed.pid)


def test_a_fork_server_that_hangs_is_replaced(tmp_path, monkeypatch, caplog):
    (tmp_path / "hanging.py").write_text("import os, time\nos.register_at_fork(before=lambda: time.sleep(600))")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("tailrace.system.forks._FORK_TIMEOUT_S", 0.1)
    with closing(ForkServer(["hanging"], {})) as server:
        child = Child(lambda connection: os._exit(4), server.start)
        assert ending(child) == "exited with status 4"
    assert "froze; starting another" in caplog.text


@contextmanager
def writing_to(descriptor):
    usual = [os.dup(1), os.dup(2)]
    for number in (1, 2):
        os.dup2(descriptor, number)
    try:
        yield
    finally:
        for number, saved in enumerate(usual, 1):
            os.dup2(saved, number)
            os.close(saved)
        os.close(descriptor)


@linux
@pytest.mark.parametrize("output", [pty.openpty, os.pipe])
def test_output_that_has_gone_fails_no_write(output):
    def target(connection):
        print("heard")
        connection.recv()
        print("unheard", flush=True)
        sys.stderr.buffer.write(b"unheard")
        while not all(os.path.samestat(os.fstat(number), Path(os.devnull).stat()) for number in (1, 2)):
            time.sleep(0.01)
        connection.send(subprocess.run("echo unheard && echo unheard >&2", shell=True).returncode)

    reader, writer = output()
    with writing_to(writer):
        child = Child(target)
    assert os.read(reader, 5) == b"heard"
    os.close(reader)
    child.connection.send(None)
    assert child.connection.poll(60) and child.connection.recv() == 0
    assert ending(child) == "exited with status 0"


@linux
def test_a_log_on_a_full_disk_fails_no_print():
    with writing_to(os.open("/dev/full", os.O_WRONLY)):
        child = Child(lambda connection: print("unheard"))
    assert ending(child) == "exited with status 0"
