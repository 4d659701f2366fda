"""Models to and from the files of other tools."""

from pyfmrt.convert.api import export_model, import_model

__all__ = ["export_model", "import_model"]
