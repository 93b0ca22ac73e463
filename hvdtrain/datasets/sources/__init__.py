"""Reads source data sets as they are distributed, in folders or archives, with a reader for each layout."""
