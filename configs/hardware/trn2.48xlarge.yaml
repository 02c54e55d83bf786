extends: trainium2
set:
  hardware.devices: 64
  hardware.tensor_degrees: [1, 2, 4, 8, 16, 64]  # collectives cannot run over 32 ranks, and 2 is unconfirmed
