"""Rules, and the runner for passes."""

from fxgraft.rewrite.pattern import Pattern, Spelling
from fxgraft.rewrite.rule import Rule
from fxgraft.rewrite.runner import Pass, PassError, name_passes, name_post_grad_passes, run_passes
from fxgraft.rewrite.site import Site

__all__ = [
    "Pass",
    "PassError",
    "Pattern",
    "Rule",
    "Site",
    "Spelling",
    "name_passes",
    "name_post_grad_passes",
    "run_passes",
]
