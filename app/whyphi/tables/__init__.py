"""Users' rows, from JSON, frames and files, become typed `Rows`, and back."""
