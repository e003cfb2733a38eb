"""Conversion to float16.

`ranges` works forwards to how large each value may be, and `needs` backwards to how exact it must be.
From these `policy` says why a node must stay in float32, and `convert` rewrites the others.
"""
