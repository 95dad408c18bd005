"""Parsing, type inference and encoding of data frame columns, for `TableEncoder`."""
