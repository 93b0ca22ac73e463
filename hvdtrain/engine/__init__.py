"""The training step. It takes a network, a task and an optimizer, and knows no strategy table and no job."""
