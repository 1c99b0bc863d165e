"""What a stored capture depends on besides its guards: the machine, the packages, the backend, settings and ops."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fxgraft import ops
from fxgraft._torch import custom_ops, operators
from fxgraft.backend import Backend
from fxgraft.cache import libraries, source_files
from fxgraft.cache.fingerprint import Unkeyable, key_of
from fxgraft.cache.machine import gpus, machine
from fxgraft.capture import global_state
from fxgraft.capture.guards.serialized import Mismatch
from fxgraft.graph import traits

_COVERED = ("aten::", "fxgraft_backward::")
"""Torch's version stands for its ops, and an `fg.op` for the twin that differentiates its body at each call."""


@dataclass(frozen=True)
class StoredConditions:
    """Holds a key for each group of conditions, and one for each member, by which a miss is explained."""

    keys: Mapping[str, str]
    members: Mapping[str, Mapping[str, str]]


class Conditions:
    """Holds the conditions as they are now, in named groups. Reading a key may raise `Unkeyable`."""

    def __init__(self, backend: Backend, told: Mapping[str, Any]) -> None:
        ignored = "cache", "observer", "spending"
        options = {name: value for name, value in vars(backend).items() if name not in ignored}
        passes = {f"the pass {name}": function for name, function in backend.passes.items()}
        self._groups: dict[str, Mapping[str, Any]] = {
            "the machine": {"its CPU, or the version of Python or torch": machine(), "its GPU": gpus()},
            "an installed package": source_files.installed_packages(),
            "the backend": passes | options | {"passes": list(passes), **told},
            "a setting of torch's": global_state.settings(),
            "a patch on torch": libraries.patches(),
        }

    @functools.cached_property
    def _keys(self) -> dict[str, str]:
        return {title: key_of(dict(group)) for title, group in self._groups.items()}

    def stored(self) -> StoredConditions:
        return StoredConditions(self._keys, {title: _keys_of(group) for title, group in self._groups.items()})

    def require(self, stored: StoredConditions) -> None:
        """Raise `Mismatch`, naming what differs, unless all is as it was."""
        for title, key in self._keys.items():
            if key != stored.keys[title]:
                then, now = stored.members[title], _keys_of(self._groups[title])
                changed = [name for name in {**now, **then} if then.get(name) != now.get(name)]
                raise Mismatch(f"{title} has changed" + (f" ({', '.join(changed[:3])})" if changed else ""))


def _keys_of(group: Mapping[str, Any]) -> dict[str, str]:
    plain = (bool, int, float, type(None))
    return {name: repr(value) if type(value) in plain else key_of(value) for name, value in group.items()}


def op_keys(names: Iterable[str], with_gradients: bool) -> dict[str, str]:
    """Return the fingerprint of each named op that is not torch's own."""
    packets = {name: operators.find_packet(name) for name in sorted(names) if not name.startswith(_COVERED)}
    return {
        name: "missing" if packet is None else key_of([packet, with_gradients and _gradient_code(packet)])
        for name, packet in packets.items()
    }


def _gradient_code(packet: Any) -> list[Any]:
    found = []
    for overload in operators.overloads_of(packet):
        if (own := ops.lookup(overload)) is not None:
            found.append(getattr(own, "formula", None))
        elif traits.is_custom(overload):
            found.append(custom_ops.gradient_code(overload))
            if found[-1] is None:
                raise Unkeyable(f"{overload.name()} has a backward that torch does not show")
    return found
