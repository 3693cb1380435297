"""Figures. Import this package lazily, because matplotlib is slow to load."""
