"""Exported folders, scored and timed by loops that share no code with the tool's."""
