"""Conversion to and from other frameworks."""
