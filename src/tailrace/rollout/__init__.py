"""How a group is made: its sources, and the driver that runs them on an engine."""
