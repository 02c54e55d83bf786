extends: trn2.48xlarge  # as one node of an UltraServer
