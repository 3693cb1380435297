"""Parsing a model's completion into an answer."""
