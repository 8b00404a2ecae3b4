import signal

import pytest
from typer.testing import CliRunner

from tailrace.cli import app


@pytest.fixture
def from_verl(monkeypatch):
    """The command, on a machine that cannot reach the hub and has nothing of it."""

    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("tailrace.verl.trainable.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("tailrace.verl.trainable.get_hf_file_metadata", unreachable)
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda *words: CliRunner().invoke(app, ["from-verl", *words])
    signal.signal(signal.SIGTERM, handler)
