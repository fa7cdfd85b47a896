"""Pictures, sound and words to the numbers that a model was trained on."""
