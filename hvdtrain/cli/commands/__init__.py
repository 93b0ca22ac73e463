"""One module per command. Each has `add_arguments(parser)` and `run(args)`, which returns the exit code."""
