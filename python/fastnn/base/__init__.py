"""Argument validation, arrays, trees, locks and configuration, which every other package uses."""
