"""`tailrace.queue` under TransferQueue's name, so that a program such as verl uses it unchanged."""

import sys

import tailrace.queue

# The submodules from which programs import the batch and sampler classes.
for name in (__name__, f"{__name__}.metadata", f"{__name__}.sampler"):
    sys.modules[name] = tailrace.queue
