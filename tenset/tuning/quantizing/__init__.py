"""`tune --quantize`: make an 8-bit or 4-bit file of a float one, and measure what that cost.

`phase` is the whole path. `examples` divides the inputs; `float_model` simplifies the graph; `int8`
or `int4` chooses nodes and hands them to ONNX Runtime's quantizer; `cost` compares the two models;
and `saved` writes the file.
"""
