"""Finds the least changes to a row that would turn an adverse outcome into a favourable one."""
