"""Plans how a job fits on its devices: layout, pass size, checkpointing and compilation. It reads no weights."""
