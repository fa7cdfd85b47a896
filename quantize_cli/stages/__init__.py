"""The steps of `pipeline`, one a file. They hold the order of the work, and no algorithm."""
