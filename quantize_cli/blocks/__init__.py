"""A model as a row of blocks, each of which runs alone on inputs that wait on disk."""
