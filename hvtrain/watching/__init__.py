"""The same checks as the Trainer's, around a training loop that the user already has."""
