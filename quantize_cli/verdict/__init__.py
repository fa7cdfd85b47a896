"""What a measurement on some samples shows of all others."""
