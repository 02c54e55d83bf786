"""The formats in which a linear layer can hold its weight."""
