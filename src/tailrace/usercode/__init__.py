"""The user's own code. `reading` takes a `snapshot` of it when a run starts, and `loading` imports it from there."""

from tailrace.usercode.loading import LOAD_DEADLINE_S, find, naming, wanted_arguments

__all__ = ["LOAD_DEADLINE_S", "find", "naming", "wanted_arguments"]
