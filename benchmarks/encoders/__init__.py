"""Rerankers, taggers, readers and two towers, each scored by an outside scorer."""
