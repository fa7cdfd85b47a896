"""Plumbing that knows nothing of models: safe writes, threads, progress and lazy sequences."""
