"""Which release of torch this is."""

import torch

_OLDEST_FOR_COMPILING = (2, 11)


def at_least(*release: int) -> bool:
    """A nightly or a build from source counts as the release that it leads to."""
    return tuple(map(int, torch.__version__.split(".")[:2])) >= release


def require_recent() -> None:
    if not at_least(*_OLDEST_FOR_COMPILING):
        raise ImportError(
            f"This part of fxgraft needs torch {'.'.join(map(str, _OLDEST_FOR_COMPILING))} or later, and this is "
            f"{torch.__version__}. Here only ops and graph queries work.",
        )
