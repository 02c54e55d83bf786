"""A run's output folder and its remote copy: what is written there, and how a run resumes from it."""
