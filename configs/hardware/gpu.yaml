# Settings shared by all GPUs. Each GPU's profile adds its memory, compute capability and dense bf16 TFLOPS.
set:
  device: cuda
