"""Evaluation metrics and error analysis, computed from a model's predictions with NumPy only."""
