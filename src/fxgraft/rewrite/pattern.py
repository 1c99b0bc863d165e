"""A computation to look for, and the ways in which it is written."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph.values import signature, tensors_in
from fxgraft.lower.tracing import Dialect
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.module_pattern import as_function
from fxgraft.rewrite.selection import Selection
from fxgraft.rewrite.skeleton import Skeleton


class NoSite(Exception):
    """A pattern raises this from `at_site`, with the reason for the refusal."""


class HasExample:
    """This base class keeps the values of example tensors out of cache keys, as only their fakes are traced."""

    example: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> HasExample:
        return self

    def fingerprint_state(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_skeletons"}
        return state | {"example": fakes.tree_map_only(torch.Tensor, signature, self.example)}


@dataclass(eq=False)
class Spelling(HasExample):
    """A spelling is one way to write a pattern. A plain function does for one with the pattern's own parameters."""

    function: Callable[..., Any]
    example: tuple[Any, ...] | None = None
    """Needed with `arguments`."""
    arguments: Callable[..., tuple[Any, ...]] | None = None
    """From this spelling's arguments to the pattern's, where they differ."""
    finish: Callable[..., Any] | None = None
    """From the pattern's result, and this spelling's arguments, to this spelling's result, where they differ."""
    applies: Callable[..., bool] | None = None
    """Whether these arguments make it the pattern at all. If not, there is no site and no near miss."""
    fused: bool = False
    """Whether it is torch's own op for the pattern."""
    needs: Sequence[tuple[str, ...]] = ()
    """Ops that it has, each followed by ops that it reads. A graph that lacks one is not searched."""
    _skeletons: dict[Dialect, Skeleton] = field(default_factory=dict, repr=False, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_skeletons": {}}

    def skeleton(self, example: tuple[Any, ...], dialect: Dialect) -> Skeleton:
        if dialect not in self._skeletons:
            names = parameters_of(self.function)
            self._skeletons[dialect] = Skeleton(by_position(self.function), names, self.example or example, dialect)
        return self._skeletons[dialect]


class Pattern(HasExample):
    """A pattern is one computation written several ways, which differ at most in where they round.

    Args:
        spellings: Functions with the same parameters. Earlier ones are looked for first.
        example: Arguments to trace with. Their shapes, dtypes and numbers do not limit where the pattern is found, and
            a parameter that is given a number captures the graph's constant. By default each is a square matrix.
        name: The name of its rules. By default it is the first spelling's.
        any_rounding: Whether a site may cast anywhere, so long as it keeps the precision of its inputs or results.

    >>> silu = fg.Pattern(lambda x: x * x.sigmoid(), lambda x: x / (1 + (-x).exp()), name="silu")
    """

    built_in = False
    """Whether it is one of the library's, whose spellings are known to trace."""
    optional: Sequence[str] = ()
    """The parameters that are None at some sites."""

    def __init__(
        self,
        *spellings: Callable[..., Any] | Spelling,
        example: Sequence[Any] | None = None,
        name: str | None = None,
        any_rounding: bool = False,
    ) -> None:
        if not spellings:
            raise ValueError("A pattern needs at least one spelling")
        self.spellings = [spelling if isinstance(spelling, Spelling) else Spelling(spelling) for spelling in spellings]
        plain = [spelling.function for spelling in self.spellings if spelling.arguments is None]
        if not plain or not all(map(callable, plain)):
            raise TypeError(f"A pattern is a function, and {(plain or spellings)[0]!r} is not")
        self.function = plain[0]
        self.name = name or str(getattr(self.function, "__name__", type(self.function).__name__))
        self.parameters = parameters_of(self.function)
        self.example = _checked_example(self, _guess_example(self.function) if example is None else example)
        self.any_rounding = any_rounding
        for other in plain[1:]:
            check_same_parameters(self.name, self.parameters, other, "one of its spellings")

    @staticmethod
    def of_module(module: torch.nn.Module, example: Sequence[Any] | torch.Tensor) -> Pattern:
        """Return the pattern of what a module computes. It is found wherever a graph does the same, in any class.

        Args:
            module: A module that returns tensors. Its other attributes, such as `eps`, become constants.
            example: Its positional arguments. The pattern's parameters are these, and then the parameters and buffers
                that it reads, in their order and by name, with `_` for each dot.

        >>> fg.Pattern.of_module(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU()), (torch.ones(2, 4),))
        Pattern(Sequential(input, _0_weight, _0_bias))
        """
        if not isinstance(module, torch.nn.Module) or not isinstance(example, (tuple, list, torch.Tensor)):
            kinds = f"a {type(module).__name__} and a {type(example).__name__}"
            raise TypeError(f"Pattern.of_module takes a module and a tuple of its arguments, not {kinds}")
        function, names, whole = as_function(module, (example,) if isinstance(example, torch.Tensor) else example)
        return Pattern(with_parameters(function, names), example=whole, name=type(module).__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Pattern({self.name}({', '.join(self.parameters)}))"

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def spellings_in(self, index: GraphIndex) -> Sequence[Spelling]:
        """Return the spellings to look for. A pattern with too many to list works them out from the graph."""
        return self.spellings

    def admits(self, spelling: Spelling, index: GraphIndex, nodes: Iterable[fx.Node]) -> bool:
        """Return whether a spelling that was worked out from the graph is one for the place that has these ops."""
        return True

    def at_site(self, spelling: Spelling, args: Sequence[Any]) -> Spelling:
        """Return the spelling whose `arguments` and `finish` hold at a site that has its ops, or raise `NoSite`.

        Each tensor among `args` is a `Ref`, so that a pattern can look at how the graph computes it.
        """
        return spelling

    def near_misses(self, index: GraphIndex) -> Iterable[tuple[fx.Node, str]]:
        """Return the places that come too far short for `spellings_in` to give a spelling, each with the reason."""
        return ()


class RuleParts(HasExample):
    """This base class holds what the matcher needs of a `Rule`, which in turn needs the runner to apply itself."""

    pattern: Pattern
    replacement: Callable[..., Any]
    when: Callable[..., Any] | None
    selection = Selection()
    tolerance: float | None = None
    required = False
    built_in = False
    """Whether it is one of the default rules, which are tested already and leave torch's fused ops alone."""
    keeps_fused_ops = True
    """Whether, being built in, it leaves torch's own op for the pattern alone."""
    aten_only = False
    """Whether it refuses each site where its replacement would call an op that is not torch's own."""


def example_tensor(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return a tensor for an example, whatever modes and defaults are set."""
    with fakes.real_tensors(), torch.inference_mode(False):
        return torch.ones(shape, dtype=dtype, device="cpu")


def _guess_example(function: Callable[..., Any]) -> tuple[Any, ...]:
    """Return a square matrix for each parameter, but for those that their default or annotation shows to be numbers."""

    def guess(parameter: inspect.Parameter) -> Any:
        if parameter.default is not parameter.empty:
            return parameter.default
        kind = getattr(parameter.annotation, "__name__", parameter.annotation)
        numbers = {"float": 0.5, "int": 1, "bool": True}
        return numbers[kind] if kind in numbers else example_tensor(8, 8)

    return tuple(map(guess, inspect.signature(function).parameters.values()))


def _checked_example(pattern: Pattern, example: Sequence[Any]) -> tuple[Any, ...]:
    if not isinstance(example, (tuple, list)):
        raise TypeError(f"The example of {pattern.name} must be a tuple of arguments, such as (x,)")
    if len(example) != len(pattern.parameters):
        raise ValueError(
            f"The pattern {pattern.name} has the parameters ({', '.join(pattern.parameters)}), "
            f"but its example has {len(example)} arguments"
        )
    for name, value in zip(pattern.parameters, example, strict=True):
        if not isinstance(value, torch.Tensor) and tensors_in(value):
            raise TypeError(f"The parameter {name!r} of {pattern.name} holds several tensors: give each its own")
    return tuple(example)


def parameters_of(pattern: Callable[..., Any]) -> tuple[str, ...]:
    parameters = _parameters(pattern)
    if parameters is None:
        raise TypeError(f"A pattern must name each of its parameters, and {pattern!r} does not: wrap it in a lambda")
    return tuple(parameter.name for parameter in parameters)


def check_same_parameters(rule: str, names: Sequence[str], function: Callable[..., Any], role: str) -> None:
    """Raise unless `function` takes the pattern's arguments. It may call them otherwise, but not mix them up."""
    if not callable(function):
        raise TypeError(f"In the rule {rule}, {role} must be a function, not {function!r}")
    parameters = _parameters(function)
    if parameters is None:
        return
    own = [parameter.name for parameter in parameters]
    required = sum(parameter.default is parameter.empty for parameter in parameters)
    moved = any(name in own and own.index(name) != position for position, name in enumerate(names))
    if moved or not required <= len(names) <= len(own):
        raise ValueError(
            f"The parameters differ in the rule {rule}: the pattern takes ({', '.join(names)}), "
            f"but {role} takes ({', '.join(own)})"
        )


def with_parameters(function: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
    """Name the parameters of a function of `*args`, as a spelling needs."""
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def by_position(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, taking its keyword-only arguments by position too."""
    parameters = _parameters(function) or []
    first = sum(parameter.kind is not parameter.KEYWORD_ONLY for parameter in parameters)
    keywords = [parameter.name for parameter in parameters[first:]]
    if not keywords:
        return function
    return lambda *args: function(*args[:first], **dict(zip(keywords, args[first:], strict=False)))


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # A builtin.
        return None
    kinds = {parameter.kind for parameter in parameters}
    return None if kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD} else parameters
