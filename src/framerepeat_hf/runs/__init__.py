"""Resumable runs: their logs, outputs and checkpoints."""
