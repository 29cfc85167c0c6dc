"""Summaries and comparisons of many decisions, and the columns that make them fast."""
