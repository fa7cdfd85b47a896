"""How a model is run on a sample. Everything above measures a model through a driver."""
