"""The project's only import of ONNX Runtime, with telemetry disabled.

ONNX Runtime reads ORT_DISABLE_TELEMETRY once, when it loads. Without the variable it sends usage
events and writes a device id below the user's home directory.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

__all__ = ["onnxruntime"]
