"""Flags, settings and keywords to one frozen `Recipe`. Imports nothing heavy."""
