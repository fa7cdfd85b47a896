"""Exported folders: which files make the model, and the folder that is written."""
