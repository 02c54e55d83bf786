"""Renders chats with the template, tokenizes them into samples, and stores the samples on disk."""
