"""Errors as parts of sentences. Nothing here imports torch."""


def headline(error: BaseException) -> str:
    """The error's type, and the first line of its message."""
    lines = str(error.msg if isinstance(error, SyntaxError) else error).strip().splitlines()
    return type(error).__name__ + (f": {lines[0]}" if lines else "")
