"""Compares a device's tuned kernels with the plain ones, before anything depends on them."""
