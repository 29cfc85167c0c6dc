"""The mathematics: arrays in, arrays out. Knows no HTTP, store or ML library."""
