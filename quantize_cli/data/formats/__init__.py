"""Files on disk to Python values, with no knowledge of the model's inputs."""
