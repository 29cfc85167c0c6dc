"""Tables, migrations and content-addressed blobs, on SQLite or PostgreSQL."""
