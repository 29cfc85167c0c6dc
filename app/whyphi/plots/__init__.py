"""Charts, shared by the console, the report and the client."""
