"""A model that is not a sequence of layers, with all its stages on this rank."""
