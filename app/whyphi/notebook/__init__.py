"""What results offer in a notebook, whether they were made in process or by a server."""
