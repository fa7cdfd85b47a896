"""The allocator: which precision each layer gets, by its harm, its time and its size."""
