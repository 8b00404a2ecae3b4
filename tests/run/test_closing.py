"""However a run ends, the environments that it opened are closed."""

import signal

import pytest

CODE = '''
import pathlib, time, uuid

class Slow:
    """An episode goes on for as long as there is a file hold-episodes beside this one."""
    def reset(self):
        self.mark = pathlib.Path(__file__).with_name(uuid.uuid4().hex)
        self.mark.with_suffix(".opened").touch()
    def step(self, action):
        time.sleep(0.05)
        return "no", len(action), not self.mark.with_name("hold-episodes").exists()
    def close(self):
        time.sleep(0.5)
        self.mark.with_suffix(".closed").touch()
'''


@pytest.fixture
def environment(run):
    (run.folder / "slow.py").write_text(CODE)
    return f"tools.environment={run.folder / 'slow.py'}:Slow"


def marks(run, suffix):
    return {file.stem for file in run.folder.glob(f"*.{suffix}")}


def test_eval_waits_for_a_slow_close(run, environment):
    run.end(run.start(environment, run.validating, command="eval"), 0)
    assert len(marks(run, "opened")) == 4
    assert marks(run, "closed") == marks(run, "opened")


def test_ctrl_c_closes_the_environments_of_unfinished_episodes(run, environment):
    run.hold("episodes")
    process = run.start(environment, "tools.max_turns=10000", "rollout.max_response_tokens=1000")
    run.until(lambda: len(marks(run, "opened")) >= 8)
    process.send_signal(signal.SIGINT)
    run.end(process, 130)
    assert marks(run, "closed") == marks(run, "opened")
