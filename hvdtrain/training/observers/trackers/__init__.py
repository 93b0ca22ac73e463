"""Experiment trackers. Rank 0 feeds a process of its own, which alone imports a client and talks to its service."""
