"""The formats that floats can be rounded to. The command line reads this before torch is imported."""

FORMATS = {"int8": 8, "int4": 4}  # the bits of a weight
OUTPUT_BITS = 8  # of the output layer in any format, since its errors reach the logits directly
