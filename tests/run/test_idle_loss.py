"""A run says so if its loss acts on an importance ratio that is always 1."""

import pytest

from tailrace.config import load_settings
from tailrace.run.checks import check_input


@pytest.mark.parametrize(
    ("words", "warned"),
    [
        ("algorithm.loss=kl_cov", True),
        ("algorithm=sapo", True),
        ("algorithm.loss=kl_cov train.passes=2", False),
        ("algorithm=cispo", False),
        ("algorithm.loss=clip_cov", False),
    ],
)
def test_one_update_a_step_brings_a_warning(run, caplog, words, warned):
    check_input(load_settings(*run.words, *words.split()), training=True)
    assert ("importance ratio is always 1" in caplog.text) == warned
