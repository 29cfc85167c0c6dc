"""The console: pages rendered by the server."""
