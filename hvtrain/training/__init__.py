"""The Trainer: its loop, its step, and evaluation."""
