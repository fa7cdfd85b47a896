"""Describe a model, and check it against a target's rules, without any data."""
