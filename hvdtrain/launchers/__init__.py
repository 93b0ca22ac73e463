"""Builds the command that starts the ranks, and supervises it. This package never imports TensorFlow."""
