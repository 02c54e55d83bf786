"""`parallel.cpu_offload` on one GPU: the model stays on the host, and its blocks are copied to the GPU in turn."""
