"""Symbolic graphs of ops: tracing, differentiation, fusion, planning and running."""
