extends: trainium1
set:
  hardware.devices: 32
  hardware.tensor_degrees: [1, 2, 8, 32]  # the runtime cannot run collectives over 4 ranks
