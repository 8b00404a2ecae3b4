"""The formats that a run stores. The report and `tailrace status` read them without importing `run/`."""
