"""`python cli.py` is `fuse`, from a checkout."""

from fusion.commands import main

if __name__ == "__main__":
    main()
