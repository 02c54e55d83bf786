extends: gpu
set:
  hardware.memory_gib: 139
  hardware.capability: 9.0
  hardware.peak_tflops: 989
  hardware.link_gb_per_s: 450
  hardware.network_gb_per_s: 50
