"""Keeps a forked child from destroying what it inherits of Gloo, Mooncake and Ray.

The child shares its parent's connections, and lacks the threads behind them. So a destructor or a finalizer that runs
there hangs or crashes the child, or its parent.
"""

import functools
import gc
import os
import weakref


def keep_in_forks(owner: object) -> None:
    """No child that is forked from now on destroys it, what it refers to, or any garbage of the parent's."""
    _owners().add(owner)


@functools.cache
def _owners() -> weakref.WeakSet[object]:
    owners: weakref.WeakSet[object] = weakref.WeakSet()

    def keep() -> None:
        kept = list(owners)
        kept.append(kept)  # a frozen cycle outlasts even the interpreter's shutdown
        gc.freeze()

    # Collecting the youngest objects takes no time, and puts the child's first collection off until after `keep`.
    os.register_at_fork(before=functools.partial(gc.collect, 0), after_in_child=keep)
    return owners
