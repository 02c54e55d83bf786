"""Tells what a row holds from its columns, and reads it as a chat, a pair, text or token ids."""
