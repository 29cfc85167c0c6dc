"""A regular package, so that one named `tests` that a dependency installs can't hide it."""
