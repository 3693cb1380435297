"""Parsing a prompt into a `Query`, and formatting a question as a prompt."""
