"""Model files: read lazily, checked before use, and written whole or not at all."""

from fusion.files.loading import load_model
from fusion.files.saving import save_model

__all__ = ["load_model", "save_model"]
