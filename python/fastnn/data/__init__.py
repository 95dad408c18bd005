"""Data sources: the user's arrays, data frames and data sets as inputs of a Program."""
