"""Timing the candidates of a `Fastest` on made-up values, and making a rule of the result."""

from __future__ import annotations

import functools
import logging
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxgraft._torch import fakes
from fxgraft.cache.code_digest import code_digest
from fxgraft.graph.values import describe, signature
from fxgraft.kernels.fastest import Fastest
from fxgraft.kernels.offers import BUILT_IN
from fxgraft.ops.comparing import agree
from fxgraft.ops.prepare import Recording, ResultLayout
from fxgraft.rewrite import Rule
from fxgraft.rewrite.pattern import by_position
from fxgraft.tune.allowance import Allowance
from fxgraft.tune.trials import Choose, Trials, is_right_on_new_values, timed

log = logging.getLogger(__name__)

STOCK = "aten"
_LARGER_THAN_A_CACHE = 64 << 20
_DISTINCT_VALUES = 8191


class TunedRule(Rule):
    """Puts the candidate that wins at each site. With no `allowance`, those that prepare weights are left out."""

    built_in = True
    keeps_fused_ops = False

    def __init__(self, fastest: Fastest, choose: Choose, allowance: Allowance | None, widened: bool) -> None:
        self._fastest, self._choose, self._allowance, self._widened = fastest, choose, allowance, widened
        self._winners: dict[Any, str] = {}
        super().__init__(fastest.pattern, self._replace, when=self._has_winner, name=f"fastest {fastest.pattern.name}")

    def without_preparing(self) -> TunedRule:
        """Return the rule for the sites that this one wanted to change, but whose arguments cannot be prepared."""
        rule = TunedRule(self._fastest, self._choose, None, self._widened)
        rule._winners = {key: name for key, name in self._winners.items() if name == STOCK}
        return rule

    def _has_winner(self, *args: Any) -> bool:
        fastest = self._fastest
        if fastest.when is not None and not by_position(fastest.when)(*args):
            return False
        if (key := signature(args)) not in self._winners:
            with fakes.guards_ignored(fakes.mode_of(args)):
                self._winners[key] = self._find_winner(args)
        return self._winners[key] != STOCK

    def _replace(self, *args: Any) -> Any:
        return by_position(self._fastest.candidates[self._winners[signature(args)]])(*args)

    def _find_winner(self, args: Sequence[Any]) -> str:
        fastest, prepares = self._fastest, {}
        for name, candidate in fastest.candidates.items():
            with Recording(dry=True) as recording:
                try:
                    by_position(candidate)(*args)
                except NotImplementedError:
                    continue
            if not recording.preparations or (self._allowance and self._allowance.admits(recording.preparations)):
                prepares[name] = bool(recording.preparations)
        if not prepares:
            return STOCK
        points = [
            list(map(_layout, point)) for point in (by_position(fastest.trials)(*args) if fastest.trials else [args])
        ]
        functions = {STOCK: fastest.pattern.function} | {name: fastest.candidates[name] for name in prepares}
        site = f"{fastest.pattern.name}({', '.join(describe(arg) for arg in args if isinstance(arg, Tensor))})"
        measured = f"{points} {self._widened} {[(name, code_digest(code)) for name, code in functions.items()]}"
        with fakes.real_tensors(), fakes.as_lowered():
            trials = functools.partial(_trials, functions, points, self._widened, fastest not in BUILT_IN)
            return self._choose(site, measured, trials, [name for name in prepares if prepares[name]]).kernel


def _layout(value: Any) -> Any:
    """Return what a trial needs of an argument, with the sizes of the call being compiled."""
    if not isinstance(value, Tensor):
        return fakes.hint(value)
    shape, strides = (tuple(map(fakes.hint, numbers)) for numbers in (value.shape, value.stride()))
    return ResultLayout(value.dtype, value.device, shape, strides)


def _trials(
    functions: dict[str, Callable[..., Any]], points: Sequence[Sequence[Any]], widened: bool, are_users: bool
) -> Trials:
    """Return a trial of each function, whose time is the geometric mean over the sets of arguments.

    A user's candidates, which our tests have not seen, are held to the reference on a second set of values too.
    """
    calls = [[_made_up(layout, widened) for layout in point] for point in points]
    expected = [fakes.tree_leaves(by_position(functions[STOCK])(*args)) for args in calls]
    tensors = [arg for arg in calls[0] if isinstance(arg, Tensor)]
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    evictor = torch.ones(_LARGER_THAN_A_CACHE // 4, dtype=torch.float32, device="cpu")
    recordings: dict[tuple[str, int], Recording] = {}

    def seconds(name: str, at: int) -> float | None:
        function, is_first = by_position(functions[name]), (name, at) not in recordings
        with recordings.setdefault((name, at), Recording()):
            if not is_first:
                evictor.sum()  # A model's weights are not in the CPU's cache when their turn comes.
                return timed(lambda: function(*calls[at]), gpus)
            is_right = all(map(agree, fakes.tree_leaves(function(*calls[at])), expected[at]))
        if is_right and are_users and name != STOCK:
            is_right = is_right_on_new_values(function, by_position(functions[STOCK]), calls[at])
        return math.inf if is_right else None

    def trial(name: str) -> float | None:
        try:
            times: list[Any] = [seconds(name, at) for at in range(len(calls))]
        except NotImplementedError:
            return math.inf
        return None if None in times else statistics.geometric_mean(times)

    return {name: functools.partial(trial, name) for name in functions}


def _made_up(layout: Any, widened: bool) -> Any:
    """Return small positive floats, which are all bfloat16 numbers if the model's weights are `widened` ones."""
    if not isinstance(layout, ResultLayout):
        return layout
    span = max(fakes.span(layout.shape, layout.strides), 1)
    values = torch.rand(
        _DISTINCT_VALUES, generator=torch.Generator().manual_seed(span), dtype=torch.float32, device="cpu"
    )
    values = values.bfloat16() if widened else values
    values = (values if layout.dtype.is_floating_point else values < 2).to(layout.device, layout.dtype)
    return values.repeat(span // _DISTINCT_VALUES + 1).as_strided(layout.shape, layout.strides)
