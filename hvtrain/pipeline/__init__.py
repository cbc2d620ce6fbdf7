"""A model as stages: where it is split, what runs when, and how tensors pass between them."""
