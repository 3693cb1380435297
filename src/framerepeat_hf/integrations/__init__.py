"""Integrations with serving and evaluation tools."""
