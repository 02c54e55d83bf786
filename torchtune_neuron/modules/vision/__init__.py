"""What turns an image into features for the decoder: one tower and one projector, with switches for each family."""
