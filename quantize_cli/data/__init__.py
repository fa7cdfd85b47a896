"""Files and in-memory objects to feeds that fit the model."""
