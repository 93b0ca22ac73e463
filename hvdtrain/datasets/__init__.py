"""Data sets on disk: reading sources, preparing shards and finding records. Nothing here imports TensorFlow."""
