"""Keys, and the console's sessions."""
