"""Reinforcement learning: sampling completions, and scoring them with rewards."""
