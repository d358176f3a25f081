"""Recipes over the engine and the trainer: what the commands run."""
