"""What turns a piece into code: Inductor, the eager compiler, or a function of the user's."""

from fxgraft.compilers.eager import Eager
from fxgraft.compilers.function import CompileFunction, FunctionCompiler
from fxgraft.compilers.inductor.compiler import Inductor
from fxgraft.compilers.protocol import Compiler

_BY_NAME: dict[str, Compiler] = {"inductor": Inductor(), "eager": Eager()}


def compiler_for(choice: str | CompileFunction) -> Compiler:
    """Return the compiler that `Backend(compiler=choice)` means."""
    if callable(choice):
        return FunctionCompiler(choice)
    if not isinstance(choice, str) or choice not in _BY_NAME:
        names = ", ".join(map(repr, _BY_NAME))
        raise ValueError(f"The compiler is {names} or a function of (graph module, inputs), not {choice!r}")
    return _BY_NAME[choice]
