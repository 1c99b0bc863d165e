"""Running rules on a graph until none fires."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxgraft.graph.meta import ORIGIN
from fxgraft.graph.source import where
from fxgraft.lower.tidy import drop_metadata_assertions
from fxgraft.lower.tracing import dialects_of
from fxgraft.observer import Observer, Refusal
from fxgraft.rewrite.compare import Miss
from fxgraft.rewrite.graft import graft
from fxgraft.rewrite.graph_index import GraphIndex, is_live
from fxgraft.rewrite.matcher import Matcher, Tracer
from fxgraft.rewrite.pattern import RuleParts, Spelling
from fxgraft.rewrite.search import Candidate, Search
from fxgraft.rewrite.site import Site
from fxgraft.rewrite.skeleton import Skeleton
from fxgraft.rewrite.unfold import unfold_written_views

_MOST_GENERATIONS = 12
_CANDIDATES_TRIED = 64


@dataclass(frozen=True, eq=False)
class Origin:
    """An origin records one firing of a rule."""

    rule: str
    after: Origin | None
    """Set if the site was made wholly of replacements: the one with the shortest history."""
    holds_pattern: bool
    """Whether the replacement has the rule's own pattern in it."""

    def history(self) -> list[str]:
        return [*(self.after.history() if self.after else ()), self.rule]

    def __deepcopy__(self, memo: dict[int, object]) -> Origin:
        return self


class Loop(RuntimeError):
    """Rules go on rewriting one another's replacements."""


class Driver:
    """A driver applies rules to one graph, which nothing else edits meanwhile."""

    def __init__(self, graph: fx.Graph, rules: Mapping[str, RuleParts], observer: Observer, post_grad: bool) -> None:
        drop_metadata_assertions(graph)
        self._index, self._tracer = GraphIndex(graph), Tracer(graph)
        self._rules, self._observer, self._post_grad = rules, observer, post_grad
        self._dialects = dialects_of(graph)
        self._misses: dict[str, dict[fx.Node, Miss]] = {}
        self._recursive: dict[fx.GraphModule, bool] = {}
        self.sites = dict.fromkeys(rules, 0)

    def apply(self, name: str) -> int:
        """Replace the sites that the rule has now. Return their number."""
        before = self.sites[name]
        self._misses[name] = {}
        for spelling, skeleton in self._skeletons(self._rules[name], self._index):
            unfold_written_views(self._index, skeleton)
            search = Search(skeleton, self._index)
            matcher = Matcher(self._rules[name], spelling, skeleton, self._index, self._tracer, self._dialects[0])
            for anchor in search.anchors():
                if is_live(anchor):
                    self._try(name, spelling, anchor, search, matcher)
        return self.sites[name] - before

    def refusals(self, name: str) -> list[Refusal]:
        """Return the near misses of the rule's last run or, with no site and none, places that differ in one op."""
        misses = {anchor: miss for anchor, miss in self._misses[name].items() if is_live(anchor) and is_live(miss.node)}
        found = [(miss.node, miss.reason) for miss in sorted(misses.values(), key=lambda miss: -miss.progress)]
        found += self._rules[name].pattern.near_misses(self._index)
        if not found and not self.sites[name] and not self._rules[name].built_in:
            found = list(self._flaws(self._rules[name]))
        return [Refusal(name, reason, where(node)) for node, reason in dict.fromkeys(found)]

    def _skeletons(self, rule: RuleParts, index: GraphIndex) -> Iterator[tuple[Spelling, Skeleton]]:
        for spelling in rule.pattern.spellings_in(index):
            if spelling.fused and rule.built_in and rule.keeps_fused_ops:
                continue
            first = spelling.skeleton(rule.pattern.example, self._dialects[0])
            yield spelling, first
            if any(node.target in first.dialect.preserved_ops for node in first.index.graph.nodes):
                for dialect in self._dialects[1:]:
                    yield spelling, spelling.skeleton(rule.pattern.example, dialect)

    def _try(self, name: str, spelling: Spelling, anchor: fx.Node, search: Search, matcher: Matcher) -> None:
        misses, pattern = self._misses[name], self._rules[name].pattern
        for candidate in itertools.islice(search.at(anchor), _CANDIDATES_TRIED):
            nodes = (pairing.theirs.node for pairing in candidate.pairings)
            if self._is_own_work(name, candidate) or not pattern.admits(spelling, self._index, nodes):
                continue
            found = matcher.site(candidate)
            if isinstance(found, Site):
                misses.pop(anchor, None)
                self._fire(name, found, candidate)
                return
            if found is not None and (anchor not in misses or found.progress > misses[anchor].progress):
                misses[anchor] = found

    def _is_own_work(self, name: str, candidate: Candidate) -> bool:
        """Return whether the rule would rewrite its own replacement, which a default rule may have tidied since."""
        origins = {self._before_tidying(pairing.theirs.node.meta.get(ORIGIN), name) for pairing in candidate.pairings}
        own = [origin for origin in origins if origin is not None and origin.rule == name]
        return any(origin.holds_pattern for origin in own) or (len(own) == len(origins) == 1)

    def _holds_pattern(self, name: str, replacement: fx.GraphModule) -> bool:
        if replacement not in self._recursive:
            index = GraphIndex(replacement.graph)
            searches = [Search(skeleton, index) for _, skeleton in self._skeletons(self._rules[name], index)]
            firsts = (next(search.at(anchor), None) for search in searches for anchor in search.anchors())
            self._recursive[replacement] = any(firsts)
        return self._recursive[replacement]

    def _before_tidying(self, origin: Origin | None, name: str) -> Origin | None:
        tidying = {other for other, rule in self._rules.items() if rule.built_in and other != name}
        while origin and origin.after and origin.rule in tidying:
            origin = origin.after
        return origin

    def _fire(self, name: str, site: Site, candidate: Candidate) -> None:
        origins: list[Any] = [pairing.theirs.node.meta.get(ORIGIN) for pairing in candidate.pairings]
        after = min(origins, key=lambda origin: len(origin.history())) if all(origins) else None
        origin = Origin(name, after, self._holds_pattern(name, site.replacement))
        history = origin.history()
        if any(history.count(rule) > _MOST_GENERATIONS for rule in history):
            names = " and ".join(rule for rule in dict.fromkeys(history) if history.count(rule) > 1)
            raise Loop(f"the rules {names} loop: they keep rewriting one another's replacements, at {site.where}")
        self._observer.fired(name, site)
        graft(site, self._index, {ORIGIN: origin}, track_storage=self._post_grad)
        self.sites[name] += 1

    def _flaws(self, rule: RuleParts) -> Iterator[tuple[fx.Node, str]]:
        # One op in two is little to go by, and is enough only if the pattern has no other spelling.
        least = 2 if len(rule.pattern.spellings) == 1 else 3
        skeletons = [skeleton for _, skeleton in self._skeletons(rule, self._index) if skeleton.size >= least]
        for skeleton in sorted(skeletons, key=lambda skeleton: -skeleton.size):
            search = Search(skeleton, self._index, allow_flaw=True)
            firsts = [found for anchor in search.anchors() for found in itertools.islice(search.at(anchor), 1)]
            if flaws := [found.flaw for found in firsts if found.flaw]:
                yield from flaws
                return
