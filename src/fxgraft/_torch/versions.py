"""Which release of torch this is."""

import torch
from torch.torch_version import TorchVersion

_OLDEST_FOR_COMPILING = (2, 11)


class OldTorch(ImportError):
    """This release of torch has too little for more than ops and graph queries."""


def at_least(*release: int) -> bool:
    """A nightly or a build from source counts as the release that it leads to."""
    return TorchVersion(".".join(torch.__version__.split(".")[:2])) >= release


def require_recent() -> None:
    if not at_least(*_OLDEST_FOR_COMPILING):
        raise OldTorch(
            f"This part of fxgraft needs torch {'.'.join(map(str, _OLDEST_FOR_COMPILING))} or later, and this is "
            f"{torch.__version__}. Here only fg.op and fg.graph work."
        )
