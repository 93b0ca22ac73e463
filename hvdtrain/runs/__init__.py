"""A run on disk: its options, folder, logs, checkpoints, status and report."""
