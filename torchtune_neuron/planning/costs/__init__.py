"""Estimates of the memory, time and communication that a plan needs."""
