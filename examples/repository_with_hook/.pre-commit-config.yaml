repos:
  - repo: /path/to/fuse  # A clone of fuse, or its git URL.
    rev: main  # `pre-commit autoupdate --bleeding-edge` pins it.
    hooks:
      - id: fuse-check
