"""The user's own code. `reading` takes a `snapshot` of it when a run starts, and `loading` imports it from there.

Code that may hang or crash runs in a `pool` of processes, whose decisions are in `scheduler` and whose child's side is
`worker`.
"""

from tailrace.usercode.loading import find, naming, wanted_arguments

__all__ = ["find", "naming", "wanted_arguments"]
