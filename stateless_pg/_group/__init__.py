"""Objects, barriers and membership. Knows nothing of NCCL."""
