"""CUDA tensors, through libnccl."""
