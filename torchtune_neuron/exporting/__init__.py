"""Models in the formats of other programs: GGUF for llama.cpp, and a Modelfile for Ollama."""
