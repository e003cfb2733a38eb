"""Our kernels: device source in `source/`, and pure functions that choose tiles and launch sizes."""
