"""Mixed precision in the manner of `apex.amp`: opt levels, master weights and loss scalers."""
