"""How `init` finds a queue that another process has: an ancestor of this one, or any process in its Ray cluster."""
