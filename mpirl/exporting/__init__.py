"""Exports a policy as an ONNX or torch.export file, which runs without mpirl."""
