import os
import subprocess
import sys

SCRIPT = """
import sys
from pathlib import Path

from tailrace.config import load_settings, public_settings
from tailrace.observe.loggers import WeightsAndBiases

settings = load_settings(sys.argv[1], "reward.kwargs.in_script=sk-4711")
logger = WeightsAndBiases("trials", Path("run").absolute(), public_settings(settings), resumed=False)
print(settings.reward.kwargs, flush=True)
logger.add(1, {"reward/mean": 0.5})
logger.close(failed=False)
"""


def test_wandb_collects_no_secret_from_the_command_the_terminal_the_script_or_git(tmp_path, need):
    need("wandb")
    (tmp_path / "run").mkdir()
    (tmp_path / "train.py").write_text(SCRIPT)
    for words in (["init", "-q"], ["remote", "add", "origin", "https://sk-4711@localhost/a.git"]):
        subprocess.run(["git", *words], cwd=tmp_path, check=True)
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SAVE_CODE": "true"}
    variables |= {"WANDB_CONSOLE": "wrap", "WANDB_CACHE_DIR": str(tmp_path / "run/cache")}
    command = [sys.executable, "train.py", "reward.kwargs.api_key=sk-4711"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True, capture_output=True)
    written = {file: file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file()}
    assert any(b"<hidden>" in content and b"reward/mean" in content for content in written.values())
    assert [file for file, content in written.items() if b"sk-4711" in content] == []
