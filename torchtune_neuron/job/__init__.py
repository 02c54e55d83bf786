"""The Job: everything that decides the result of a run, independent of the hardware."""
