import subprocess
import sys
from contextlib import closing

from tailrace.observe.timeline import Change, Timeline
from tailrace.system.disk import read_lines


def test_only_changes_are_written_and_a_resume_closes_what_a_kill_left_open(tmp_path):
    file = tmp_path / "timeline.jsonl"
    file.write_text("of a run that left no checkpoint\n")
    with closing(Timeline(file, [])) as timeline:
        for role, state in [("trainer", "idle"), ("trainer", "idle"), ("reward", "idle"), ("reward", "ended")]:
            timeline.mark(role, 0, state)
    with file.open("a") as stream:
        stream.write('{"time_s":100,"role":"trainer","rank":0,"state":"training"}\n{"time_s":10')
    with closing(Timeline(file, read_lines(file, Change))) as timeline:
        timeline.mark("trainer", 0, "starting")
    changes = read_lines(file, Change)
    assert [change.state for change in changes] == ["idle", "idle", "ended", "training", "dead", "ended", "starting"]
    assert (changes[4].role, changes[4].cause) == ("trainer", "the whole run was killed")
    assert changes[-1].time_s >= 100
    assert timeline.deaths.total() == 0


def test_a_dead_post_that_is_given_up_has_ended(tmp_path):
    with closing(Timeline(tmp_path / "timeline.jsonl", [])) as timeline:
        for rank, state in enumerate(["dead", "dead", "idle"]):
            timeline.mark("rollout", rank, state)
        timeline.keep_only({("rollout", 0)})
    assert list(timeline.states.values()) == ["dead", "ended", "idle"]


def test_what_a_full_disk_refuses_is_written_once_there_is_room(tmp_path):
    code = """if True:
        import pathlib, resource, sys
        from tailrace.observe.timeline import Timeline
        timeline = Timeline(pathlib.Path(sys.argv[1]), [])
        for rank, room in enumerate([80, 80, 80, -1]):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, -1))
            timeline.mark("rollout", rank, "idle")
    """
    subprocess.run([sys.executable, "-c", code, file := tmp_path / "t.jsonl"], check=True)
    assert [change.rank for change in read_lines(file, Change)] == [0, 1, 2, 3]
