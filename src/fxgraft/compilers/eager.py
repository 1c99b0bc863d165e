"""The compiler that runs a piece op by op."""

from __future__ import annotations

from torch import fx

from fxgraft.compilers.protocol import Compiler, Settings
from fxgraft.graph.codegen import PythonCode
from fxgraft.observer import Code


class Eager(Compiler):
    def compile(self, module: fx.GraphModule, settings: Settings) -> Code:
        return PythonCode.of(module)
