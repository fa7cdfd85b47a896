"""Searches over `Choices`: for accuracy first, and then for speed."""
