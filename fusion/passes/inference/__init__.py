"""Shape inference. `shapes` is the walk."""
