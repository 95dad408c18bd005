"""Layers: parameters, and a `forward` method written in ops."""
