"""How answers are read, compared and scored."""
