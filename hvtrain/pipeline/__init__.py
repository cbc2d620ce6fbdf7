"""Splitting, balancing, schedules, stages and their executors."""
