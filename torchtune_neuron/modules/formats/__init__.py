"""The formats in which a linear layer can store its weight."""
