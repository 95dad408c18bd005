"""Graph passes: canonicalization, fusion and algorithm selection."""
