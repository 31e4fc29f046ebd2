"""The int8 CPU backend on ONNX Runtime. Only `export` imports torch."""
