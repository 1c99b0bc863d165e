"""Running passes in order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from torch import fx

from fxgraft._torch import fakes
from fxgraft.errors import headline
from fxgraft.graph import edit, effects
from fxgraft.graph.subgraphs import inner_modules
from fxgraft.graph.values import attribute, mode_of, value_of
from fxgraft.lower.tracing import dialects_of, set_dialects
from fxgraft.observer import Observer
from fxgraft.rewrite.driver import Driver
from fxgraft.rewrite.pattern import RuleParts

Pass = Callable[[fx.Graph], object]


class PassError(RuntimeError):
    """The pass `name` raised, or left a graph that cannot run."""

    def __init__(self, name: str, cause: BaseException) -> None:
        super().__init__(f"The pass {name} failed with {headline(cause)}")
        self.name = name


def name_passes(passes: Iterable[Pass], taken: Iterable[str] = ()) -> dict[str, Pass]:
    """Return the passes by name, in order. A second with one name is `name_2`, and so on."""
    if callable(passes) or isinstance(passes, str):
        raise TypeError(f"Passes come in a list: write [{passes!r}]")
    named: dict[str, Pass] = {}
    used = set(taken)
    for function in passes:
        if not callable(function) or hasattr(function, "spellings"):
            raise TypeError(f"{function!r} is not a pass: give a Rule, or a function that edits an fx.Graph")
        stem = str(getattr(function, "name", None) or getattr(function, "__name__", type(function).__name__))
        names = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
        named[next(name for name in names if name not in named and name not in used)] = function
    return named


def name_post_grad_passes(passes: Iterable[Pass], taken: Iterable[str] = ()) -> dict[str, Pass]:
    """Name passes that run inside Inductor, whose cache knows no module paths and skips them on a hit."""
    named = name_passes(passes, taken)
    for name, rule in named.items():
        if isinstance(rule, RuleParts) and (rule.selection or rule.required):
            raise ValueError(f"The rule {name} has only, skip or required, so it must be among a Backend's `passes`")
    return named


def run_passes(
    passes: Mapping[str, Pass], graph: fx.Graph, observer: Observer | None = None, post_grad: bool = False
) -> int:
    """Run each pass once, and each run of neighbouring rules until none of them fires. Return the number of sites."""
    observer = observer or Observer()
    sites = 0
    for are_rules, group in itertools.groupby(passes.items(), key=lambda item: isinstance(item[1], RuleParts)):
        if are_rules:
            sites += _settle(dict(group), graph, observer, post_grad)  # type: ignore[arg-type]
            continue
        for name, function in group:
            with observed(name, graph, observer, post_grad):
                function(graph)
                _repair(graph)
    return sites


def _settle(rules: Mapping[str, RuleParts], graph: fx.Graph, observer: Observer, post_grad: bool) -> int:
    inner = [] if post_grad else inner_modules(graph, _feeds_control_flow)  # Inductor runs its hook on those itself.
    for module in inner:
        set_dialects(module, dialects_of(graph))
    graphs = [graph, *(module.graph for module in inner)]
    drivers = [Driver(searched, rules, observer, post_grad) for searched in graphs]
    idle = 0
    for name in itertools.cycle(rules):
        with observed(name, graph, observer, post_grad):
            fired = sum(driver.apply(name) for driver in drivers)
        idle = 0 if fired else idle + 1
        if idle == len(rules):
            break
    for module in inner:
        module.recompile()
    if type(observer).refused is not Observer.refused:
        for driver, name in itertools.product(drivers, rules):
            for refusal in driver.refusals(name):
                observer.refused(refusal)
    return sum(count for driver in drivers for count in driver.sites.values())


def _feeds_control_flow(node: fx.Node) -> bool:
    names = {getattr(user.target, "__name__", "") for user in effects.forward_users(node)}
    return bool(names & {"cond", "while_loop", "map_impl", "scan", "invoke_subgraph"})


@contextmanager
def observed(name: str, graph: fx.Graph, observer: Observer, post_grad: bool) -> Iterator[None]:
    observer.before_pass(name, graph, post_grad)
    try:
        yield
    except Exception as error:
        raise PassError(name, error) from error
    observer.after_pass(name, graph, post_grad)


def _repair(graph: fx.Graph) -> None:
    """Check a hand-written pass's graph, and give its new nodes the fake values that later stages need."""
    graph.lint()
    for node in graph.nodes:
        if node.op in ("call_function", "get_attr") and "val" not in node.meta and value_of(node) is None:
            if node.op == "call_function":
                edit.infer(node)
            elif not isinstance(attribute(node), fx.GraphModule):
                node.meta["val"] = fakes.fresh(attribute(node), mode_of(graph))
