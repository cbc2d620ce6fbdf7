"""Where a model is split, and which device each part goes to."""
