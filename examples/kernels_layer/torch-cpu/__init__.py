"""A kernel in the format of Hugging Face's `kernels`. A real one has its compiled library beside this file."""

from . import layers

__all__ = ["layers"]
