"""The labels of evaluation samples, and the scores made from them."""
