"""`Rule(required=True)`: a call in none of whose graphs the rule has a site raises.

Each Program says as it runs which of these rules it holds, so a warm start and a cached graph count like a new one.
Where one graph is the whole call, the error comes before it runs. Otherwise only the end of the call can tell.
A method such as `generate` counts as one call, since a rule may be meant for its encoder or its first step alone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from fxgraft._torch import compiled_calls
from fxgraft.errors import RequiredRuleError
from fxgraft.observer import GraphBreak, MatchedSite, Observer, Refusal, Where
from fxgraft.runtime.graph_breaks import BreakWatch

_NO_SITE = "it has no site"
_open: ContextVar[tuple[_Call, ...] | None] = ContextVar("open_calls", default=())
"""The calls under way that require a rule. None while nothing is to be raised."""


@dataclass(frozen=True)
class Outcome:
    """An outcome says how the required rules fared in one graph."""

    misses: Mapping[str, str | None]
    """For each rule, why it has no site, or None if it has one."""
    is_whole_call: bool
    ending: GraphBreak | None
    """The graph break that the graph ends in."""

    def note(self) -> None:
        """Tell the calls under way that the graph is about to run."""
        if (calls := _open.get()) is None:
            return
        is_watched = any(call.names == self.misses.keys() for call in calls)
        # Under a plain `torch.compile`, this is the first that we see of a call.
        is_watched = is_watched or compiled_calls.around_calls(Requirement(self.misses).enter)
        is_last_chance = (self.is_whole_call or not is_watched) and not _is_in_method(self.misses)
        if is_last_chance and (sentences := unmet(self.misses, [self.misses])):
            raise RequiredRuleError(". ".join(sentences))
        for call in _open.get() or ():
            call.graphs.append(self)


class Tally:
    """A tally stands before an observer, and keeps what an `Outcome` needs."""

    def __init__(self, names: Collection[str], observer: Observer) -> None:
        self.misses: dict[str, str | None] = dict.fromkeys(names, _NO_SITE)
        self._observer = observer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._observer, name)

    def fired(self, name: str, site: MatchedSite) -> None:
        if name in self.misses:
            self.misses[name] = None
        self._observer.fired(name, site)

    def refused(self, refusal: Refusal) -> None:
        if self.misses.get(refusal.rule) == _NO_SITE:
            self.misses[refusal.rule] = why_no_site(refusal.rule, [refusal])
        self._observer.refused(refusal)


def why_no_site(rule: str, refusals: Iterable[Refusal]) -> str:
    """Say that a rule has no site, with the first of its refusals, which is the nearest."""
    nearest = next((refusal for refusal in refusals if refusal.rule == rule), None)
    return _NO_SITE + (f". The nearest miss is at {nearest.where}: {nearest.reason}" if nearest else "")


@dataclass
class _Call:
    names: Collection[str]
    graphs: list[Outcome] = field(default_factory=list)
    is_method: bool = False


def _is_in_method(names: Collection[str]) -> bool:
    return any(call.is_method and set(call.names) == set(names) for call in _open.get() or ())


@contextlib.contextmanager
def as_one_call(names: Collection[str]) -> Iterator[None]:
    """Judge together the compiled calls that a method makes. One that falls back to eager still raises for itself."""
    if not names or (calls := _open.get()) is None:
        yield
        return
    token = _open.set((*calls, method := _Call(names, is_method=True)))
    try:
        yield
    finally:
        _open.reset(token)
    if method.graphs:
        Requirement(names).judge(method.graphs)


class Requirement:
    """A requirement watches the calls of one compiled function. `eager` may know why a call ran no graph."""

    def __init__(self, names: Collection[str], eager: Callable[[], str | None] = lambda: None) -> None:
        self._names, self._eager = dict.fromkeys(names).keys(), eager
        self._breaks: dict[Where, GraphBreak] = {}  # Dynamo tells of these, and of its limit, only once.
        self._is_at_limit = False

    def enter(self) -> Callable[[bool], None]:
        """Begin a call, and return the function that ends it, given whether it has returned."""
        if (calls := _open.get()) is None:
            return lambda has_returned: None
        call, watch = _Call(self._names), BreakWatch()
        _open.set((*calls, call))

        def leave(has_returned: bool) -> None:
            _open.set(calls)
            self._breaks |= {found.where: found for found in watch.breaks()}
            self._is_at_limit |= bool(watch.at_limit())
            if has_returned and (self._is_at_limit or not call.graphs or not _is_in_method(self._names)):
                self.judge(call.graphs)

        return leave

    def judge(self, graphs: Sequence[Outcome]) -> None:
        """Raise unless each rule has a site in one of the graphs that a call ran."""
        misses = [graph.misses for graph in graphs]
        if not unmet(self._names, misses):
            return
        breaks = self._breaks | {graph.ending.where: graph.ending for graph in graphs if graph.ending}
        sentences = unmet(self._names, misses, self._eager())
        sentences += ["Dynamo has reached its recompile limit"] * self._is_at_limit
        sentences += [f"There is a {found}".rstrip(".") for found in breaks.values()]
        raise RequiredRuleError(". ".join(sentences))


def unmet(names: Collection[str], graphs: Collection[Mapping[str, str | None]], eager: str | None = None) -> list[str]:
    """Return a sentence for each rule that has a site in none of a call's graphs, given the `misses` of those."""
    idle = "the call runs eagerly" + (f", because {eager}" if eager else "")
    reasons = {name: [misses[name] for misses in graphs if name in misses] for name in names}
    return [
        f"The rule {name} is required, but {max(filter(None, own), key=len, default=idle)}"
        for name, own in reasons.items()
        if None not in own
    ]


@contextlib.contextmanager
def waived() -> Iterator[None]:
    """For a block, raise nothing. A check reports a required rule with its other findings."""
    token = _open.set(None)
    try:
        yield
    finally:
        _open.reset(token)
