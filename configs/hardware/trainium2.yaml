# A rank is one logical NeuronCore, which by default is two physical cores. A chip has four logical cores.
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
      parallel.preferred_tensor: 4  # tensor parallelism within a chip and FSDP across chips, as in AWS's recipes
  - from_billions: 30
    set:
      activation_checkpointing: true
      parallel.reshard_after_forward: true
