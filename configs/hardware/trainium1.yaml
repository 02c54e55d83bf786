# A rank is one NeuronCore. Trn1 trains only through XLA, with a process for each core.
set:
  device: xla
  hardware.memory_gib: 16
  hardware.peak_tflops: 95
  hardware.utilisation: 0.25
  hardware.topology: trn1
  parallel.fuse: true
rules:
  - from_billions: 2
    set:
      activation_checkpointing: true
      parallel.preferred_tensor: 8  # as in AWS's examples
