"""The update, the loop, replay and checkpoints."""
