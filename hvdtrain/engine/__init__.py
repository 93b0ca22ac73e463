"""The training step. It takes a network, a task and an optimizer, and does not depend on strategy tables or jobs."""
