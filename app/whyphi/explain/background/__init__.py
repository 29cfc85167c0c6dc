"""The background: its rows, its summaries, and what it shows about other rows."""
