extends: gpu
set:
  hardware.memory_gib: 14.7
  hardware.capability: 7.5
  hardware.peak_tflops: 65
  dtype: fp16  # the T4 has no bf16, so peak_tflops is for fp16
