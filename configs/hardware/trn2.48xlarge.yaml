extends: trainium2
set:
  hardware.devices: 64
  hardware.tensor_degrees: [1, 2, 4, 8, 16, 64]  # 32 cannot be routed, and 2 is unconfirmed
