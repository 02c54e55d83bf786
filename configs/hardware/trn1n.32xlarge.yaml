extends: trn1.32xlarge  # with twice the network bandwidth
