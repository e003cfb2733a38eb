"""MIOpen: asking the installed library what it fuses, and executing convolutions on it.

The modules in `portable/` also run under the `python3` of a deployment image.
"""
