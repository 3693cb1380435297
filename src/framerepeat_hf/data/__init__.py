"""Loading question datasets and subtitle files."""
