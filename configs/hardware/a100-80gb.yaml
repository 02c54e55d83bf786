extends: gpu
set:
  hardware.memory_gib: 79.2
  hardware.capability: 8.0
  hardware.peak_tflops: 312
  hardware.link_gb_per_s: 300
  hardware.network_gb_per_s: 25
