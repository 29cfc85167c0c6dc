"""Durable jobs, their dispatcher, and the executors that run their blocks."""
