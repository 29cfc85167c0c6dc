"""Making, committing, finding and erasing records."""
