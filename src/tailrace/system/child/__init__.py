"""Child processes that cannot outlive their parent, and neither can anything that they start.

    parent (`outside`) -> keeper (`keeper`) -> child (`inside`) -> whatever the child starts

A child is a fresh interpreter, so a user's script needs no `__main__` guard. It is in a process group of its own, so
Ctrl-C reaches only the parent.
"""

from tailrace.system.child.inside import remove_at_end, set_up, setting_up
from tailrace.system.child.outside import NO_PROGRESS_BARS, Child, Process, limit_waits, new_interpreter

__all__ = [
    "NO_PROGRESS_BARS",
    "Child",
    "Process",
    "limit_waits",
    "new_interpreter",
    "remove_at_end",
    "set_up",
    "setting_up",
]
