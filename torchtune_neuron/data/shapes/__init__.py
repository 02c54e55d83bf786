"""Detects a row's shape from its columns, and reads the row as a chat, a preference pair, text or token ids."""
