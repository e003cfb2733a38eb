"""Graph rewrites, a file per pass. `fusion.pipeline` lists them in order."""
