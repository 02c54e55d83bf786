"""Loads a model on one device, and generates completions with it."""
