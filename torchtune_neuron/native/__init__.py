"""Fused C++ kernels for CPUs, compiled on first use. Without a compiler, PyTorch's own operators do their work."""
