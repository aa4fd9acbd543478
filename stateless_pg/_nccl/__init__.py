"""The ctypes binding to NCCL's C ABI. Imports neither torch nor the process group."""
