"""Renders chats with the template, tokenizes them into samples, and caches those."""
