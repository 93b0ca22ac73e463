"""The `prepare` command, which converts a source data set into shards."""
