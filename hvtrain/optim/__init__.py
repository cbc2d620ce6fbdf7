"""From gradients to new weights: buckets, the allreduce, master weights and loss scaling."""
