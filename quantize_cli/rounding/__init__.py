"""From float weights to integers and a corrected bias."""
