"""Brings a session's copy of a quantized model into one form, in which the kinds of fusion find it.

Each layer becomes a ConvInteger or a MatMulInteger, and all else DequantizeLinear, a float operator and
QuantizeLinear. Files are never changed by this.
"""
