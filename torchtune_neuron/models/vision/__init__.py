"""Reads each family's vision tower and projector from its config.json, with their names in transformers."""
