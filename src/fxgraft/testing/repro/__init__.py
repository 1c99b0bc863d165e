"""Small scripts that show a fault by themselves."""

from fxgraft.testing.repro.scripts import TRYING, for_broken_pass, for_trial, for_values, in_words

__all__ = ["TRYING", "for_broken_pass", "for_trial", "for_values", "in_words"]
