"""Executes models on our kernels: lower, plan memory, compile and tune, then replay."""
