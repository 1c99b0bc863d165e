"""The changes to Python objects that Dynamo has noted so far in a capture, and will make after the graph has run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch._dynamo import variables
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting, VariableTracker

from fxgraft.capture import sources
from fxgraft.capture.reuse.layer_calls import SEQUENCES, is_constant

Net = dict[tuple[VariableTracker, str], VariableTracker]


class Mutations:
    """Logs an object each time it is mutated. `on_track` sees each object that Dynamo begins to follow."""

    def __init__(self, output: Any, on_track: Callable[[VariableTracker], None]) -> None:
        self.log: list[VariableTracker] = []
        self.older: dict[int, VariableTracker] = {}
        """Those in the log that were there before the capture began."""
        self.attributes_read: list[tuple[VariableTracker, str]] = []
        """Of plain objects. Before each read, Dynamo asks whether the attribute has been set."""
        self._output = output
        effects = self._effects = output.side_effects
        track, allow = effects.track_object_existing, effects.check_allowed_side_effect
        was_set = effects.has_pending_mutation_of_attr

        def tracked(value: Any, variable: VariableTracker, *args: Any, **kwargs: Any) -> VariableTracker:
            on_track(variable)
            return track(value, variable, *args, **kwargs)

        def changing(variable: VariableTracker, *args: Any, **kwargs: Any) -> bool:
            self.log.append(variable)
            if isinstance(variable.mutation_type, (AttributeMutationExisting, ValueMutationExisting)):
                self.older[id(variable)] = variable
            return allow(variable, *args, **kwargs)

        def reading(owner: VariableTracker, name: str, *kinds: Any) -> bool:
            if holds_attributes_only(owner.unwrap()) and not (kinds and name == "__dict__"):
                self.attributes_read.append((owner.unwrap(), name))
            return was_set(owner, name, *kinds)

        effects.track_object_existing, effects.check_allowed_side_effect = tracked, changing
        effects.has_pending_mutation_of_attr = reading

    @property
    def lost_track(self) -> bool:
        """Return whether Dynamo now uses an unwatched copy of its notes, as it does after a higher-order op."""
        return self._output.side_effects is not self._effects

    def net(self) -> Net:
        """Return the attributes of older objects that now have another value, and so none that was set back."""
        return {
            (owner, name): value
            for owner in self.older.values()
            for name, value in self._effects.store_attr_mutations.get(owner, {}).items()
            if not is_as_before(owner, name, value.unwrap())
        }

    def objects_in(self, owner: Any) -> dict[str, VariableTracker]:
        """Return those of a plain object's attributes that Dynamo follows, as they are now."""
        tracked, assigned = self._effects.id_to_variable, self._effects.store_attr_mutations.get(owner, {})
        own = getattr(owner.value, "__dict__", {})
        found = {name: tracked[id(value)] for name, value in own.items() if id(value) in tracked}
        return {name: variable.unwrap() for name, variable in (found | assigned).items()}

    def has_tensor_with_attributes(self, roots: Iterable[Any], value_at: Callable[[Any], Any]) -> bool:
        """Look among `roots`, and in their tuples and lists. `value_at` gives the object behind a source."""
        for variable in (root.unwrap() for root in roots):
            if type(variable) is variables.TensorVariable:
                own = getattr(value_at(variable.source), "__dict__", ()) if variable.source else ()
                if self._effects.store_attr_mutations.get(variable) or any(name[0] != "_" for name in own):
                    return True
            elif type(variable) in SEQUENCES and self.has_tensor_with_attributes(variable.items, value_at):
                return True
        return False

    def reachable(self, roots: Iterable[VariableTracker]) -> dict[int, VariableTracker]:
        found: dict[int, VariableTracker] = {}
        seen: dict[int, Any] = {}
        waiting = list(roots)

        def note(variable: VariableTracker) -> None:
            found[id(variable)] = variable
            waiting.extend(self._effects.store_attr_mutations.get(variable, {}).values())

        while waiting:
            VariableTracker.visit(note, waiting.pop(), seen)
        return found


def holds_attributes_only(variable: VariableTracker) -> bool:
    """Return whether `net` shows every mutation of a variable, as it does not for a list or a dict."""
    return type(variable) is variables.UserDefinedObjectVariable


def is_as_before(owner: Any, name: str, value: Any) -> bool:
    attributes = getattr(owner.value, "__dict__", {}) if holds_attributes_only(owner) else {}
    if name not in attributes:
        return False
    if is_constant(value):
        return type(value.value) is type(attributes[name]) and repr(value.value) == repr(attributes[name])
    return value.source is not None and owner.source is not None and value.source.name == f"{owner.source.name}.{name}"


def name_of(variable: VariableTracker) -> str:
    if variable.source is not None:
        return sources.describe(variable.source.name)
    return f"a {type(variable.value).__name__}" if "value" in vars(variable) else "a container"  # type: ignore[attr-defined]
