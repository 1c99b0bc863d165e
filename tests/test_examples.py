from pathlib import Path

import pytest
from processes import forked

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs(example, tiny_llama, tmp_path):
    """Each example takes a model as its first argument, and asserts its own result."""
    done = forked(example, tiny_llama, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.strip()
