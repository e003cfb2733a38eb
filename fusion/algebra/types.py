"""The tensors that kernels take. Types are named as NumPy names them."""

FLOATS = ("float32", "float16")
NUMBERS = (*FLOATS, "int8", "uint8", "int32", "int64")
ANY = (*NUMBERS, "bool", "float64", "int16", "uint16", "uint32", "uint64")
QUANTIZED = ("int8", "uint8", "int16", "uint16")
MAX_RANK = 8
