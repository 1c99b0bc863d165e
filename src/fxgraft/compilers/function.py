"""A function of the user's as the compiler."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxgraft._torch import fakes
from fxgraft.compilers.protocol import Compiler, Settings, example_inputs
from fxgraft.observer import Code

CompileFunction = Callable[[fx.GraphModule, list[Any]], Code]


@dataclass
class FunctionCompiler(Compiler):
    function: CompileFunction
    is_built_in: bool = False

    def compile(self, module: fx.GraphModule, settings: Settings) -> Code:
        with fakes.real_tensors():
            return self.function(fx.GraphModule(module, module.graph), example_inputs(module))
