"""ONNX files and `torch.export` archives."""

from netdsl.runtime.exporting.formats import ExportError, check_destination, export, exported_program

__all__ = ["ExportError", "check_destination", "export", "exported_program"]
