"""Results as text, JSON, Markdown and HTML. Imports nothing heavy."""
