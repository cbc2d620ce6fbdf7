"""Saving and resuming: what a checkpoint holds, its files, and the run's folder."""
