"""A run folder written by each released format version. These files are never written again."""
