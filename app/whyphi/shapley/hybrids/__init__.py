"""Scores of hybrid rows, from their coalitions and mostly without building the rows."""
