"""What a stored capture depends on besides its guards: the machine, the packages, the backend, settings and ops."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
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


StoredConditions = Mapping[str, Mapping[str, str]]
"""For each group of conditions, a key for each member."""
_BACKEND = "the backend"
_AS_A_WHOLE = "which of its parts are one object"


class Conditions:
    """Holds the conditions as they are now, in named groups. Making it, and each method, may raise `Unkeyable`."""

    def __init__(self, backend: Backend, told: Mapping[str, Any]) -> None:
        ignored = "cache", "observer", "spending"
        options = {name: value for name, value in vars(backend).items() if name not in ignored}
        passes = {f"the pass {name}": function for name, function in backend.passes.items()}
        self._backend = passes | options | {"passes": list(passes), **told}
        self._backend_key = key_of(self._backend)
        groups: dict[str, Mapping[str, Any]] = {
            "the machine": {"its CPU, or the version of Python or torch": machine(), "its GPU": gpus()},
            "an installed package": source_files.installed_packages(),
            "a setting of torch's": global_state.settings(),
            "a patch on torch": libraries.patches(),
        }
        self._keys = {title: _keys_of(group) for title, group in groups.items()}

    def stored(self) -> StoredConditions:
        return self._keys | {_BACKEND: _keys_of(self._backend) | {_AS_A_WHOLE: self._backend_key}}

    def require(self, stored: StoredConditions) -> None:
        """Raise `Mismatch`, naming what differs, unless all is as it was."""
        is_same_backend = stored[_BACKEND][_AS_A_WHOLE] == self._backend_key
        for title, now in (self._keys if is_same_backend else self.stored()).items():
            if now != (then := stored[title]):
                changed = [name for name in {**now, **then} if then.get(name) != now.get(name) and name != _AS_A_WHOLE]
                raise Mismatch(f"{title} has changed ({', '.join(changed[:3]) or _AS_A_WHOLE})")


def _keys_of(group: Mapping[str, Any]) -> dict[str, str]:
    return {name: _key(value) for name, value in group.items()}


def _key(value: Any) -> str:
    """Return a number as it is, and a digest of all else, which may be a secret."""
    if type(value) in (bool, int, float, type(None)):
        return repr(value)
    is_text = type(value) is str or (type(value) is list and all(type(item) is str for item in value))
    return hashlib.sha256(ascii(value).encode()).hexdigest() if is_text else key_of(value)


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
