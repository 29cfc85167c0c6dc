"""The use cases, with no HTTP in them. Each takes the `Service` and its `Caller` first."""
