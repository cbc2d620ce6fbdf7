"""Loading data: `job.loader`, and what hvtrain knows of PyTorch's own loaders."""
