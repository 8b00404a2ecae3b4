"""Writes settings.md from the code: python docs/settings.py"""

import json
from pathlib import Path

from tailrace.config import describe, help_text
from tailrace.config.settings import Settings
from tailrace.queue import settings as queue

HEAD = """# Settings

Give settings in YAML files, as `key=value` words, or as keywords from Python; [Runs](runs.md) has examples. An unknown
key is an error that suggests the nearest one. `docs/settings.py` writes this page from the code.

A setting that can have no effect is refused, such as `algorithm.gae_lambda` without `gae`, or `eval.temperature`
without `data.val`. Three kinds pass: a value that is the default or the preset's; one from a run's `config.yaml`; and
one that is left over because you switched its feature off, as in `recipe.yaml lora.rank=0`.

"""
QUEUE_HEAD = """
## A queue by itself

For `tailrace queue serve`, `tq.init(...)` and `tq.Server(...)`; see [The sample queue](queue.md).

"""


def table(settings: type) -> str:
    rows = (f"| `{key}` | `{json.dumps(f.default)}` | {help_text(f)} |\n" for key, f in describe(settings))
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


def page() -> str:
    return HEAD + table(Settings) + QUEUE_HEAD + table(queue.Settings)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
