"""C++ is built and loaded where the temp folder is mounted noexec."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxgraft as fg
from fxgraft._torch import native

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux loads a library from memory")


def executable_files():
    lines = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    return {fields[5] for fields in lines if "x" in fields[1] and len(fields) == 6}


def test_libraries_stay_apart_and_hold_no_descriptor(tmp_path):
    functions, descriptors = [], len(os.listdir("/proc/self/fd"))
    for number in 1, 2:
        command = [os.environ.get("CXX", "g++"), "-shared", "-x", "c++", "-", "-o", tmp_path / "built.so"]
        subprocess.run(command, input=f'extern "C" int number() {{ return {number}; }}', text=True, check=True)
        functions.append(native.load((tmp_path / "built.so").read_bytes(), ctypes.CDLL).number)
    assert [function() for function in functions] == [1, 2]
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_compiled_model_runs_no_code_from_the_temp_folder():
    before = executable_files()
    fast = fg.compile(lambda x: (x * 0.731).tanh() + 1)
    for size in 3, 5:
        x = torch.randn(size)
        torch.testing.assert_close(fast(x), (x * 0.731).tanh() + 1)
    loaded = executable_files() - before
    assert not [path for path in loaded if "torchinductor" in path or "library.so" in path]
    assert any(path.startswith("/memfd:") for path in executable_files())
