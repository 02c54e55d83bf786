"""The Python functions and environments that a model may call: their schemas, and the threads that run them."""
