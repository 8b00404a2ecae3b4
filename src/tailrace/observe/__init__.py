"""What people see of a run: metrics, responses, the timeline, a diagnosis, the terminal view and the loggers."""
