"""Reads rows from files, folders and Hub datasets."""
