"""Arrays to feeds: types, the batch axis, stacks and fixed batches."""
