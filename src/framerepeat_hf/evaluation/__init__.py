"""Evaluation runs, metrics and plots."""
