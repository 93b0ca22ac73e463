"""Training objectives, and the evaluation of models."""
