"""Fully asynchronous reinforcement learning for language models.

The public interface is what this module exports, the settings, the command line, the scorers of `tailrace.rewards`,
`tailrace.queue` and `tailrace.comm`; docs/stability.md has the whole list.
"""

from tailrace.api import compare, evaluate, export, train
from tailrace.errors import InputError, RunError

__all__ = ["InputError", "RunError", "compare", "evaluate", "export", "train"]
