"""The Python API: `finetune`, `load`, `evaluate` and `export`. They leave the process's state as they found it."""
