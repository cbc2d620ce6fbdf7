"""From a file to batches: its records, their columns, their tokens, and a store of them all."""
