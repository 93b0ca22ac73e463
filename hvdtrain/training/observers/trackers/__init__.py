"""Experiment trackers. Rank 0 sends records to a separate process, the only one that uses the tracker's client."""
