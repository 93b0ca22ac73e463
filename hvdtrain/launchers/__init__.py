"""Builds the command that starts the ranks, and supervises it. Never imports TensorFlow."""
