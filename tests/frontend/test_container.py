"""A cache that was filled at build time, in the process that serves."""

from processes import forked, fresh

SCRIPT = """
import sys, torch, fxgraft as fg
from fxgraft.kernels import native

torch.manual_seed(0)
torch.set_num_threads(int(sys.argv[1]))
model = torch.nn.Sequential(torch.nn.Linear(64, 4096), torch.nn.Mish()).requires_grad_(False)
backend = fg.Backend(fg.int8_rules(), tune=False)
fast = fg.compile(lambda x: model(x).square().mean(), backend)
for rows in map(int, sys.argv[2:]):
    x = torch.randn(rows, 64)
    torch.testing.assert_close(fast(x), model(x).square().mean(), rtol=0.01, atol=0)
print([start.warm for start in fg.starts(fast)], native.load(torch.float32) is not None)
"""


def test_another_path_and_thread_count_with_no_compiler(tmp_path):
    def run(process, home, *arguments, **variables):
        done = process(home / "serve.py", *arguments, FXGRAFT_CACHE_DIR=home / "cache", **variables)
        return done.stdout.strip(), done.stderr

    (tmp_path / "build").mkdir()
    (tmp_path / "build" / "serve.py").write_text(SCRIPT)
    printed, errors = run(forked, tmp_path / "build", 2, 64)
    assert printed == "[False] True", errors
    home = (tmp_path / "build").rename(tmp_path / "serving")
    for path in home.rglob("*"):
        path.chmod(path.stat().st_mode & 0o555)
    printed, errors = run(fresh, home, 3, 64, 5, CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=tmp_path / "empty")
    assert printed == "[True, False] True", errors
    assert errors.count("run with the eager compiler") == 1
