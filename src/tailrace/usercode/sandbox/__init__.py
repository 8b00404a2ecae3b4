"""A sandbox for Python that a model wrote, made with bubblewrap.

A `Sandbox` is the rules, and a `Session` is one sandbox that runs under them. The session's first process runs
`inside/launcher.py`, and then a script that talks to the session. `Programs` uses one to run whole programs.
"""

from tailrace.usercode.sandbox.programs import Output, Programs
from tailrace.usercode.sandbox.rules import Sandbox, Stopped, Unavailable
from tailrace.usercode.sandbox.session import Session, check

__all__ = ["Output", "Programs", "Sandbox", "Session", "Stopped", "Unavailable", "check"]
