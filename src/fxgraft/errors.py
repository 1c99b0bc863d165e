"""Errors as parts of sentences. Nothing here imports torch."""


def headline(error: BaseException) -> str:
    """Return the error's type, and the first line of its message."""
    lines = str(error.msg if isinstance(error, SyntaxError) else error).strip().splitlines()
    return type(error).__name__ + (f": {lines[0]}" if lines else "")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that a device or the host had no memory left. Torch has no type for the host's."""
    is_torchs = any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__)
    return is_torchs or isinstance(error, MemoryError) or "DefaultCPUAllocator: can't allocate memory" in str(error)
