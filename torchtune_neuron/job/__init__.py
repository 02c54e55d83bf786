"""The Job: everything that decides the result of a run, whatever the hardware."""
