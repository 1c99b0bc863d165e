"""Errors as parts of sentences. Nothing here imports torch."""


class RequiredRuleError(RuntimeError):
    """A call would run, or has run, without a rule that is `required`. The message says why.

    >>> rule = fg.Rule(fg.patterns.swiglu, lambda gate, up: gate * gate.sigmoid() * up, required=True)
    >>> try:
    ...     fg.compile(torch.nn.Tanh(), fg.Backend([rule], compiler="eager"))(torch.ones(2))
    ... except fg.RequiredRuleError as error:
    ...     print(error)
    The rule swiglu is required, but it has no site
    """


def headline(error: BaseException) -> str:
    """Return the error's type, and the first line of its message."""
    lines = str(error.msg if isinstance(error, SyntaxError) else error).strip().splitlines()
    return type(error).__name__ + (f": {lines[0]}" if lines else "")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that a device or the host had no memory left. Torch has no type for the host's."""
    is_torchs = any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__)
    return is_torchs or isinstance(error, MemoryError) or "DefaultCPUAllocator: can't allocate memory" in str(error)
