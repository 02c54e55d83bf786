"""The Python calls `finetune`, `load`, `evaluate` and `export`. They leave the process as they found it."""
