"""The zoo, and the importer from ONNX to compute graphs."""
