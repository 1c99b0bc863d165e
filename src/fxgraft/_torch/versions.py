"""Which release of torch this is."""

import torch

_OLDEST_FOR_COMPILING = (2, 11)
_NEWEST_TESTED = (2, 16)


def at_least(*release: int) -> bool:
    """Return whether torch is this release or later. A nightly counts as the release that it leads to."""
    return tuple(map(int, torch.__version__.split(".")[:2])) >= release


def is_tested() -> bool:
    """Return whether our hooks into Dynamo have been tested on this release."""
    return not at_least(_NEWEST_TESTED[0], _NEWEST_TESTED[1] + 1)


def require_recent() -> None:
    if not at_least(*_OLDEST_FOR_COMPILING):
        raise ImportError(
            f"This part of fxgraft needs torch {'.'.join(map(str, _OLDEST_FOR_COMPILING))} or later, and this is "
            f"{torch.__version__}. Here only ops and graph queries work.",
        )
