"""Float-to-float rewrites that give a transformer encoder fewer tokens to compute."""
