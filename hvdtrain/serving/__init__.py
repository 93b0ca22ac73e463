"""Using a trained model: evaluation, prediction and export."""
