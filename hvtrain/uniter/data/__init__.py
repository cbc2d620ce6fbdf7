"""From UNITER's databases to the micro-batches of an update."""
