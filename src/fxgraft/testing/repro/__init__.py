"""Small scripts that show a fault by themselves."""

from fxgraft.testing.repro.scripts import TRYING, for_broken_pass, for_results, for_trial, in_words

__all__ = ["TRYING", "for_broken_pass", "for_results", "for_trial", "in_words"]
