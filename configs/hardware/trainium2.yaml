# A rank is one logical NeuronCore of two physical ones, the default. A chip has four.
set:
  device: neuron
  hardware.memory_gib: 24
  hardware.peak_tflops: 166.75
  hardware.utilisation: 0.25
  hardware.topology: trn2
  parallel.fuse: true
rules:
  - from_billions: 1
    set:
      parallel.preferred_tensor: 4  # within a chip, and FSDP across chips, as AWS's recipes have it
  - from_billions: 30
    set:
      activation_checkpointing: true
      parallel.reshard_after_forward: true
