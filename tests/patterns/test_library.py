import pytest

import fxgraft as fg
from fxgraft.lower.dialects import DEFAULT


@pytest.mark.parametrize("name", sorted(set(fg.patterns.__all__) - {"attention"}))
def test_each_spelling_traces_and_is_looked_for_in_its_own_graph(name):
    pattern = getattr(fg.patterns, name)
    for spelling in pattern.spellings:
        assert spelling in pattern.spellings_in(spelling.skeleton(pattern.example, DEFAULT).scene)
