"""How tensors pass between stages: by a copy within a rank, over NCCL, or through the host."""
