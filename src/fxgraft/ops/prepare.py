"""`fg.prepare`: a function of weights, which a compiled graph runs once for each weight and not at each call.

While a replacement is traced, a call leaves the op `fxgraft::prepare` in the graph. That op runs the function, so the
graph is right as it stands; `passes/hoist.py` later moves it out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fxgraft._torch import fakes, tracing
from fxgraft.cache.code_digest import code_digest
from fxgraft.cache.fingerprint import fingerprint
from fxgraft.graph.values import dtype_name

_preparations: list[Preparation] = []
"""Those that graphs name, by position."""


class Prepare:
    """Holds a function that `fg.prepare` has marked."""

    __qualname__: str

    def __init__(self, function: Callable[..., Any], fake: Callable[..., Any] | None) -> None:
        self.__name__ = self.__qualname__ = type(function).__name__
        functools.update_wrapper(self, function, updated=())
        self.function, self.fake = function, fake

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.function(*args, **kwargs)
        if (recording := _recording.get()) is not None:
            return recording.result_of(self, args, kwargs)
        leaves = fakes.tree_leaves((args, kwargs))
        if not any(isinstance(leaf, tracing.FunctionalTensor) for leaf in leaves):
            return self.function(*args, **kwargs)
        if any(isinstance(leaf, fakes.SYMBOLIC) and fakes.symbols_in(leaf) for leaf in leaves):
            raise TypeError(f"{self.__name__} is given a dynamic size, which does not come from weights alone")
        preparation, tensors = Preparation.of(self, args, kwargs)
        with torch.no_grad():
            results = iter(PREPARE(tensors, self.__name__, preparation.position()))
        return fakes.tree_map(lambda leaf: leaf and next(results), preparation.layouts(tensors)[1])

    def fingerprint_state(self) -> dict[str, Any]:
        """Return what compiled code depends on, which is only the layout of the results."""
        return {"layout": self.function if self.fake is None else self.fake, "code": code_digest(self.function)}

    def __reduce__(self) -> str:
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<prepare {self.__name__}>"


def prepare(fn: Callable[..., Any] | None = None, *, fake: Callable[..., Any] | None = None) -> Any:
    """Mark a function of weights and constants, so that a replacement's call of it runs once for each weight.

    It runs again when that weight changes. Outside a compile it is a plain call.

    Args:
        fn: Any Python that returns a tensor, or several in tuples, lists or dicts.
        fake: A function with the same parameters that returns empty tensors like the results. Without it, `fn` is
            run on fake tensors, and on random ones if that fails.

    >>> @fg.prepare
    ... def turned(weight):
    ...     return weight.t().contiguous()
    >>> rule = fg.Rule(lambda x, weight: x @ weight.t(), lambda x, weight: torch.mm(x, turned(weight)))
    """
    if fn is None:
        return functools.partial(prepare, fake=fake)
    if not callable(fn) or not (fake is None or callable(fake)):
        raise TypeError(f"fg.prepare takes a function, and another as fake=, not {fake if callable(fn) else fn!r}")
    return Prepare(fn, fake)


class Recording:
    """Notes the calls of marked functions in a `with` block. In a later block, they give the same results at once.

    With `dry`, the arguments are fake, and so are the results, and `preparations` lists the calls.
    """

    def __init__(self, dry: bool = False) -> None:
        self.preparations: list[Preparation] = []
        self._dry, self._results, self._next = dry, [], 0  # type: ignore[var-annotated]

    def __enter__(self) -> Recording:
        self._token, self._next = _recording.set(self), 0
        return self

    def __exit__(self, *error: object) -> None:
        _recording.reset(self._token)

    def result_of(self, marked: Prepare, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._next == len(self._results):
            if self._dry:
                self.preparations.append(Preparation.of(marked, args, kwargs)[0])
            self._results.append(((self._dry and marked.fake) or marked.function)(*args, **kwargs))
        self._next += 1
        return self._results[self._next - 1]


_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


class Preparation:
    """Holds a marked function with the arguments that are no tensors. Equal ones share their prepared values."""

    def __init__(self, marked: Prepare, arguments: tuple[Any, Any]) -> None:
        """Take `args` and `kwargs`, with the class `Tensor` in place of each tensor."""
        self.marked, self._arguments = marked, arguments
        self._key = marked.function, fingerprint(arguments) or tuple(map(id, fakes.tree_leaves(arguments)))
        self._layouts: dict[Hashable, tuple[list[ResultLayout], Any]] = {}

    @staticmethod
    def of(marked: Prepare, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Preparation, list[Tensor]]:
        """Return the preparation that a call means, and the tensors among its arguments."""
        arguments = fakes.tree_map(
            lambda leaf: Tensor if torch.is_tensor(leaf) else fakes.to_sympy(leaf), (args, kwargs)
        )
        new = Preparation(marked, arguments)
        known = next((other for other in _preparations if other == new), new)
        return known, list(filter(torch.is_tensor, fakes.tree_leaves((args, kwargs))))

    def position(self) -> int:
        if self not in _preparations:
            _preparations.append(self)
        return _preparations.index(self)

    def call(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        args, kwargs = fakes.tree_map(lambda leaf: next(given) if leaf is Tensor else leaf, self._arguments)
        return function(*args, **kwargs)

    def __call__(self, tensors: Sequence[Tensor], layouts: Sequence[ResultLayout]) -> list[Tensor]:
        """Run the function on real tensors, and return new tensors with the `layouts` that the graph has for them."""
        results = self._tensors_among(self.call(self.marked.function, tensors))
        found = [ResultLayout.of(result) for result in results]
        if [layout[:3] for layout in found] != [layout[:3] for layout in layouts]:
            gave, wanted = (", ".join(map(str, side)) for side in (found, layouts))
            raise RuntimeError(
                f"{self.marked.__name__} gave {gave}, but its graph was compiled for {wanted}. The sizes and dtypes of "
                "its results must follow from those of its arguments, and agree with fake="
            )
        taken = set(map(fakes.storage_of, tensors))
        for at, result in enumerate(results):
            if found[at] != layouts[at] or result.storage_offset() or fakes.storage_of(result) in taken:
                results[at] = layouts[at].empty().copy_(result)
            taken.add(fakes.storage_of(results[at]))
        return results

    def layouts(self, tensors: Sequence[Tensor]) -> tuple[list[ResultLayout], Any]:
        """Return the layouts of the results for arguments like these, and the results' nesting."""
        key = tuple(map(ResultLayout.of, tensors))
        if key not in self._layouts:
            with fakes.real_tensors(), fakes.as_lowered():
                example = self._example(key)
            nesting = fakes.tree_map_only(Tensor, lambda _: Tensor, example)
            self._layouts[key] = [ResultLayout.of(result) for result in self._tensors_among(example)], nesting
        return self._layouts[key]

    def _example(self, layouts: Sequence[ResultLayout]) -> Any:
        try:
            with tracing.tracing_fakes(fakes.new_mode()), tracing.failures_unlogged():
                example = self.call(self.marked.fake or self.marked.function, [layout.empty() for layout in layouts])
            if not fakes.symbols_in(fakes.tree_leaves(example)):
                return example
        except Exception:
            if self.marked.fake is not None:
                raise
        generator = torch.Generator().manual_seed(0)
        made_up = [layout.empty().copy_(torch.rand(layout.shape, generator=generator)) for layout in layouts]
        return self.call(self.marked.function, made_up)

    def _tensors_among(self, result: Any) -> list[Tensor]:
        leaves = [leaf for leaf in fakes.tree_leaves(result) if leaf is not None]
        if not leaves or not all(isinstance(leaf, Tensor) and leaf.layout == torch.strided for leaf in leaves):
            raise TypeError(f"{self.marked.__name__} must return dense tensors, alone or in tuples, lists or dicts")
        return leaves

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Preparation) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Preparation, (self.marked, self._arguments)


class ResultLayout(NamedTuple):
    """Holds all that a graph knows of a prepared tensor."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> ResultLayout:
        return ResultLayout(
            tensor.dtype, tensor.device, tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride()))
        )

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"


def preparation_at(position: Any) -> Preparation:
    """Return the preparation that a call of `fxgraft::prepare` names by its last argument."""
    return _preparations[position]


def _run(tensors: list[Tensor], name: str, position: int) -> list[Tensor]:
    return _preparations[position](tensors, _preparations[position].layouts(tensors)[0])


def _fake(tensors: list[Tensor], name: str, position: int) -> list[Tensor]:
    return [layout.empty() for layout in _preparations[position].layouts(tensors)[0]]


_library = torch.library.Library("fxgraft", "FRAGMENT")
_library.define("prepare(Tensor[] tensors, str name, int position) -> Tensor[]")
_library.impl("prepare", _run, "CompositeExplicitAutograd")
_library.impl("prepare", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("fxgraft::prepare", _fake, lib=_library)
PREPARE = torch.ops.fxgraft.prepare.default
