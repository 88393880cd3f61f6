"""Checkpoints, and the models that read them."""
