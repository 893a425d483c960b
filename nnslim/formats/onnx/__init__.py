"""The ONNX format: models are edited with onnx-ir and run with ONNX Runtime."""
