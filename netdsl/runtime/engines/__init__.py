"""Runs a model's exported graph on ONNX Runtime or OpenVINO, for `freeze`."""
