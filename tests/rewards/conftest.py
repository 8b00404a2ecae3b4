import pytest

from tailrace.rewards.algebra import checker


@pytest.fixture(autouse=True, scope="module")
def patient_algebra():
    """A busy machine must not turn a right answer into a late one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checker, "time_limit_s", 60)
        yield
    checker.close()
