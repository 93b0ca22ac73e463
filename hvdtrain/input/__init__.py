"""Which samples a step gets, and the pipeline that delivers them."""
