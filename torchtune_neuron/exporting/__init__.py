"""Exports models to other programs: GGUF for llama.cpp, a Modelfile for Ollama, and a repository on the Hub."""
