"""Diagnosis for a training loop that the user already has."""

from hvtrain.training.watch.loop import watch

__all__ = ["watch"]
