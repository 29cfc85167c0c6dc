"""Estimators, which sample coalitions and report their error."""
