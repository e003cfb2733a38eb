"""What `fuse bench`, `fuse compile` and `fuse doctor` do."""
