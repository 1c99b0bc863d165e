"""Running rules on a graph until none fires."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxgraft.graph.source import ORIGIN, where
from fxgraft.lower.dialects import dialects_of
from fxgraft.lower.tidy import drop_metadata_assertions
from fxgraft.observer import Observer, Refusal
from fxgraft.rewrite.compare import Miss
from fxgraft.rewrite.graft import graft
from fxgraft.rewrite.graph_index import GraphIndex, is_live
from fxgraft.rewrite.matcher import Matcher, Tracer
from fxgraft.rewrite.pattern import Spelling
from fxgraft.rewrite.rule import Rule
from fxgraft.rewrite.search import Candidate, Search
from fxgraft.rewrite.site import Site
from fxgraft.rewrite.skeleton import Skeleton
from fxgraft.rewrite.unfold import unfold_written_views

_MOST_GENERATIONS = 12
_CANDIDATES_TRIED = 64


@dataclass(frozen=True, eq=False)
class Origin:
    """One firing of a rule."""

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
    """Applies rules to one graph, which nothing else edits meanwhile."""

    def __init__(self, graph: fx.Graph, rules: Mapping[str, Rule], observer: Observer, post_grad: bool) -> None:
        drop_metadata_assertions(graph)
        self._scene, self._tracer = GraphIndex(graph), Tracer(graph)
        self._rules, self._observer, self._post_grad = rules, observer, post_grad
        self._dialects = dialects_of(graph)
        self._misses: dict[str, dict[fx.Node, Miss]] = {}
        self._recursive: dict[fx.GraphModule, bool] = {}
        self.sites = dict.fromkeys(rules, 0)

    def apply(self, name: str) -> int:
        """Replace the sites that the rule has now. Returns their number."""
        before = self.sites[name]
        self._misses[name] = {}
        for spelling, skeleton in self._skeletons(self._rules[name], self._scene):
            unfold_written_views(self._scene, skeleton)
            search = Search(skeleton, self._scene)
            matcher = Matcher(self._rules[name], spelling, skeleton, self._scene, self._tracer, self._dialects[0])
            for anchor in search.anchors():
                if is_live(anchor):
                    self._try(name, spelling, anchor, search, matcher)
        return self.sites[name] - before

    def refusals(self, name: str) -> list[Refusal]:
        """The near misses of the rule's last run. For a rule with no site and none, those that differ in one op."""
        misses = {anchor: miss for anchor, miss in self._misses[name].items() if is_live(anchor) and is_live(miss.node)}
        found = [(miss.node, miss.reason) for miss in sorted(misses.values(), key=lambda miss: -miss.progress)]
        found += self._rules[name].pattern.near_misses(self._scene)
        if not found and not self.sites[name] and not self._rules[name].built_in:
            found = list(self._flaws(self._rules[name]))
        return [Refusal(name, reason, where(node)) for node, reason in dict.fromkeys(found)]

    def _skeletons(self, rule: Rule, scene: GraphIndex) -> Iterator[tuple[Spelling, Skeleton]]:
        for spelling in rule.pattern.spellings_in(scene):
            if spelling.fused and rule.built_in:
                continue
            first = spelling.skeleton(rule.pattern.example, self._dialects[0])
            yield spelling, first
            if any(node.target in first.dialect.preserved_ops for node in first.scene.graph.nodes):
                yield from ((spelling, spelling.skeleton(rule.pattern.example, each)) for each in self._dialects[1:])

    def _try(self, name: str, spelling: Spelling, anchor: fx.Node, search: Search, matcher: Matcher) -> None:
        misses, pattern = self._misses[name], self._rules[name].pattern
        for candidate in itertools.islice(search.at(anchor), _CANDIDATES_TRIED):
            nodes = (each.theirs.node for each in candidate.pairings)
            if self._is_own_work(name, candidate) or not pattern.admits(spelling, self._scene, nodes):
                continue
            found = matcher.site(candidate)
            if isinstance(found, Site):
                misses.pop(anchor, None)
                self._fire(name, found, candidate)
                return
            if found is not None and (anchor not in misses or found.progress > misses[anchor].progress):
                misses[anchor] = found

    def _is_own_work(self, name: str, candidate: Candidate) -> bool:
        """Whether the rule would be rewriting its own replacement, which a default rule may have tidied since."""
        origins = {self._before_tidying(each.theirs.node.meta.get(ORIGIN), name) for each in candidate.pairings}
        own = [each for each in origins if each is not None and each.rule == name]
        return any(each.holds_pattern for each in own) or (len(own) == len(origins) == 1)

    def _holds_pattern(self, name: str, replacement: fx.GraphModule) -> bool:
        if replacement not in self._recursive:
            scene = GraphIndex(replacement.graph)
            searches = [Search(skeleton, scene) for _, skeleton in self._skeletons(self._rules[name], scene)]
            self._recursive[replacement] = any(
                next(each.at(anchor), None) for each in searches for anchor in each.anchors()
            )
        return self._recursive[replacement]

    def _before_tidying(self, origin: Origin | None, name: str) -> Origin | None:
        while (
            origin and origin.after and origin.rule != name and getattr(self._rules.get(origin.rule), "built_in", False)
        ):
            origin = origin.after
        return origin

    def _fire(self, name: str, site: Site, candidate: Candidate) -> None:
        origins: list[Any] = [each.theirs.node.meta.get(ORIGIN) for each in candidate.pairings]
        after = min(origins, key=lambda each: len(each.history())) if all(origins) else None
        origin = Origin(name, after, self._holds_pattern(name, site.replacement))
        history = origin.history()
        if any(history.count(each) > _MOST_GENERATIONS for each in history):
            names = [each for each in dict.fromkeys(history) if history.count(each) > 1]
            raise Loop(
                f"the rules {' and '.join(names)} loop: they keep rewriting one another's replacements, at {site.where}"
            )
        self._observer.fired(name, site)
        graft(site, self._scene, {ORIGIN: origin}, track_storage=self._post_grad)
        self.sites[name] += 1

    def _flaws(self, rule: Rule) -> Iterator[tuple[fx.Node, str]]:
        # One op in two is little to go by, and is enough only if the pattern has no other spelling.
        least = 2 if len(rule.pattern.spellings) == 1 else 3
        skeletons = [skeleton for _, skeleton in self._skeletons(rule, self._scene) if skeleton.size >= least]
        for skeleton in sorted(skeletons, key=lambda each: -each.size):
            search = Search(skeleton, self._scene, allow_flaw=True)
            flaws = [
                found.flaw
                for anchor in search.anchors()
                for found in itertools.islice(search.at(anchor), 1)
                if found.flaw
            ]
            if flaws:
                yield from flaws
                return
