"""Subclasses that compute the same as their parents with less memory traffic. Each backend picks the ones it needs."""
