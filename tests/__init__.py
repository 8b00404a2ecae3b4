"""A package, so that it comes before the `tests` that the wheels of some peers install."""
