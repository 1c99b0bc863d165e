"""A layer that is copied instead of traced must give what tracing it would have given."""

import copy
import dataclasses
import enum
import functools
import inspect
import random
from collections import Counter

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from watching import Watch

import fxgraft as fg

DEPTH = 4


def eager_backend():
    return fg.Backend((), compiler="eager", tune=False, cache=False)


class Layer(nn.Module):
    """Its `forward` is `body`, and `attributes` are its own."""

    kind_wide = 2.0

    def __init__(self, body, **attributes):
        super().__init__()
        self.body, self.linear = body, nn.Linear(4, 4)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, shared):
        return self.body(self, x, shared)


class Stack(nn.Module):
    def __init__(self, body, attributes=lambda i: {}):
        super().__init__()
        self.layers = nn.ModuleList(Layer(body, **attributes(i)) for i in range(DEPTH))

    def forward(self, x, shared):
        for layer in self.layers:
            x = layer(x, shared)
        return x


def plain(layer, x, shared):
    return layer.linear(x).tanh()


def same_as_eager(model, shared=None, change=None, grad=False, dynamic=None):
    """Compares two calls, and one more after `change`. Gives how `Layer` was captured at first."""
    sides = [copy.deepcopy((model, shared)), (model, shared)]
    fast = fg.compile(model, eager_backend(), dynamic=dynamic)
    for step in range(3 if change else 2):
        x, seen = torch.randn(3 + step * bool(dynamic), 4), []
        for (module, passed), call in zip(sides, (sides[0][0], fast), strict=True):
            torch.manual_seed(step), random.seed(step)
            if step == 2:
                change(module)
            given = x.clone()
            with torch.set_grad_enabled(grad):
                result = call(given, passed)
            if grad:
                result.square().sum().backward()
            counts = [getattr(each, "count", 0) for each in module.modules()]
            state = passed if isinstance(passed, (list, dict)) else getattr(passed, "__dict__", None)
            state = [passed.rows, passed.count] if isinstance(passed, Slots) else state
            state = passed.state() if isinstance(passed, Pair) else state
            seen.append([result, given, module.state_dict(), [each.grad for each in module.parameters()], counts])
            seen[-1].append([] if isinstance(passed, nn.Module) else state)
        torch.testing.assert_close(seen[1], seen[0])
    return next((each.layers.get("Layer") for each in fg.starts(fast)), None)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("grad", [False, True])
def test_equal_layers_are_traced_once(grad, dynamic):
    tally = same_as_eager(Stack(plain), grad=grad, dynamic=dynamic)
    assert (tally.traced, tally.reused) == (1 + grad, DEPTH - 1 - grad)  # The first input needs no gradient.


class Sign(enum.Enum):
    UP = 1
    DOWN = -1


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float


def scaled_by(factor):
    return lambda x: x * factor


def marked(function):
    function.mark = True
    return function


def with_default(factor):
    return lambda x, factor=factor: x * factor


class Doubles:
    def apply(self, x):
        return x * 2


class Triples:
    def apply(self, x):
        return x * 3


class Lenient:
    def __init__(self, **values):
        vars(self).update(values)

    def __getattr__(self, name):
        if name != "gain":
            raise AttributeError(name)
        return 1


def looks_up(table, x):
    try:
        return x * table["a"]
    except KeyError:
        return x


UNGUARDED = {
    "a class to ask about": (lambda v, x: x + issubclass(Doubles, v), Doubles, Triples),
    "default": (lambda v, x: v(x), with_default(2), with_default(3)),
    "zero's sign": (lambda v, x: x + x.copysign(v), 0.0, -0.0),
    "attribute over __getattr__": (lambda v, x: x * v.gain, Lenient(), Lenient(gain=2)),
    "vars": (lambda v, x: x * len(vars(v)), Lenient(a=1), Lenient(a=1, b=1)),
    "tensor method": (lambda v, x: v(x), torch.Tensor.relu, torch.Tensor.sigmoid),
    "operator": (lambda v, x: v(x, 3), torch.Tensor.__add__, torch.Tensor.__mul__),
    "function's attribute": (lambda v, x: x + hasattr(v, "mark"), scaled_by(2), marked(scaled_by(2))),
    "missing key": (looks_up, {"b": 2}, {"a": 2}),
}
"""Dynamo, in some release, would not see a later change from one of these to the other."""

ODD_ONES = {
    "float": (lambda v, x: x * v, 0.5, 0.25),
    "int": (lambda v, x: x.roll(v, 1), 1, 2),
    "int and float": (lambda v, x: x + isinstance(v, int), 1, 1.0),
    "branch": (lambda v, x: x.sin() if v else x.cos(), True, False),
    "none": (lambda v, x: x if v is None else x + v, None, 2),
    "string": (lambda v, x: F.gelu(x * 9, approximate=v), "none", "tanh"),
    "method name": (lambda v, x: getattr(x, v)(), "sin", "cos"),
    "tuple": (lambda v, x: x * sum(v), (1, 2), (1, 3)),
    "list length": (lambda v, x: x * len(v), [1], [1, 1]),
    "dict order": (lambda v, x: x * next(iter(v.values())), {"a": 1, "b": 2}, {"b": 2, "a": 1}),
    "dict key": (lambda v, x: x * v.get("a", 5), {"b": 2}, {"a": 2}),
    "set": (lambda v, x: x + (1 in v), {1}, {2}),
    "range": (lambda v, x: x * sum(v), range(3), range(4)),
    "slice": (lambda v, x: x + x[:, v], slice(0, 1), slice(1, 2)),
    "enum": (lambda v, x: x * v.value, Sign.UP, Sign.DOWN),
    "dtype": (lambda v, x: (x * 9).to(v).float(), torch.float32, torch.int32),
    "dataclass": (lambda v, x: x * v.scale, Options(1.0), Options(2.0)),
    "builtin": (lambda v, x: v(x), torch.sin, torch.cos),
    "functional": (lambda v, x: v(x), F.relu, F.silu),
    "closure": (lambda v, x: v(x), scaled_by(2), scaled_by(3)),
    "partial": (lambda v, x: v(x), functools.partial(torch.add, other=1), functools.partial(torch.add, other=2)),
    "object": (lambda v, x: v.apply(x), Doubles(), Triples()),
    "bound method": (lambda v, x: v(x), Doubles().apply, Triples().apply),
    "class": (lambda v, x: v().apply(x), Doubles, Triples),
    "submodule": (lambda v, x: v(x), nn.ReLU(), nn.Sigmoid()),
    "submodule's option": (lambda v, x: v(x), nn.LeakyReLU(0.1), nn.LeakyReLU(0.5)),
    "sequence": (lambda v, x: v(x), nn.Sequential(nn.Tanh()), nn.Sequential(nn.Tanh(), nn.Tanh())),
    "bias": (lambda v, x: v(x), nn.Linear(4, 4, bias=False), nn.Linear(4, 4)),
    "tensor shape": (lambda v, x: x * len(v), torch.ones(2), torch.ones(3)),
    "tensor values": (lambda v, x: x * v, torch.tensor(2.0), torch.tensor(3.0)),
    "numpy number": (lambda v, x: x * v, torch.tensor(2.0).numpy()[()], torch.tensor(3.0).numpy()[()]),
}


@pytest.mark.parametrize("name", ODD_ONES | UNGUARDED)
def test_a_layer_that_differs_in_an_attribute_keeps_its_own_behaviour(name):
    use, usual, odd = (ODD_ONES | UNGUARDED)[name]
    if inspect.ismethoddescriptor(usual) and torch.__version__ < "2.12":
        pytest.skip("Dynamo itself confuses these methods, with any backend")
    model = Stack(
        lambda layer, x, _: use(layer.value, layer.linear(x)),
        lambda i: {"value": copy.deepcopy(odd if i == 2 else usual)},
    )
    same_as_eager(
        model, change=name in ODD_ONES and (lambda model: setattr(model.layers[3], "value", copy.deepcopy(odd)))
    )


def test_the_reason_names_what_differs():
    tally = same_as_eager(Stack(lambda layer, x, _: layer.linear(x) * layer.gain, lambda i: {"gain": 1 + (i == 2)}))
    assert (tally.traced, tally.reused) == (2, 2)
    assert "layers.2.gain" in tally.reason


def test_alternating_layers_are_traced_once_each():
    tally = same_as_eager(Stack(lambda layer, x, _: layer.linear(x) * layer.gain, lambda i: {"gain": 1 + i % 2}))
    assert (tally.traced, tally.reused) == (2, 2)


def test_an_attribute_that_is_not_read_does_not_matter():
    assert same_as_eager(Stack(plain, lambda i: {"index": i})).traced == 1


class Halves(nn.Module):
    def forward(self, weight):
        return weight / 2


CHANGES = {
    "hook": lambda layer: layer.register_forward_hook(lambda module, args, result: result + 1),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda module, args: (args[0] * 2, args[1])),
    "inner hook": lambda layer: layer.linear.register_forward_hook(lambda module, args, result: -result),
    "forward": lambda layer: setattr(layer, "forward", lambda x, shared: x * 3),
    "inner forward": lambda layer: setattr(layer.linear, "forward", torch.sin),
    "mode": lambda layer: layer.eval(),
    "class attribute": lambda layer: setattr(layer, "kind_wide", 5.0),
    "new attribute": lambda layer: setattr(layer, "extra", 5.0),
    "weight": lambda layer: setattr(layer.linear, "weight", nn.Parameter(torch.eye(4))),
    "frozen weight": lambda layer: layer.linear.weight.requires_grad_(False),
    "parametrisation": lambda layer: parametrize.register_parametrization(layer.linear, "weight", Halves()),
}


def reads_much(layer, x, shared):
    return layer.linear(x).tanh() * layer.kind_wide + layer.training + getattr(layer, "extra", 0)


@pytest.mark.parametrize("name", CHANGES)
def test_one_layer_that_is_changed_before_or_after_the_capture_is_seen(name):
    model = Stack(reads_much)
    CHANGES[name](model.layers[2])
    same_as_eager(model, change=lambda model: CHANGES[name](model.layers[1]), grad=name == "frozen weight")


class Holder:
    def __init__(self, **values):
        vars(self).update(values)


def counts_itself(layer, x, shared):
    layer.count += 1
    return layer.linear(x) * layer.count


def counts_in_argument(layer, x, shared):
    shared.count += 1
    return layer.linear(x) * shared.count


def appends(layer, x, shared):
    shared.append(x + 1)
    return layer.linear(x) * len(shared)


def writes_buffer(layer, x, shared):
    layer.seen.add_(x.sum(0))
    return layer.linear(x) + layer.seen


def replaces_tensor(layer, x, shared):
    layer.seen = layer.seen + x.sum(0)
    return layer.linear(x) + layer.seen


def writes_argument(layer, x, shared):
    shared[0].add_(x.sum(0))
    return layer.linear(x) + shared[0]


def writes_row(layer, x, shared):
    shared[0][layer.index] += x.sum(0)
    return layer.linear(x) + shared[0].sum(0)


def writes_slot(layer, x, shared):
    shared[layer.index] = shared[layer.index] + x
    return layer.linear(shared[layer.index])


def hands_on(layer, x, shared):
    previous, shared.last = shared.last, x
    return layer.linear(x) + previous


def turns_gradients_off(layer, x, shared):
    with torch.no_grad():
        scale = layer.linear(x)
    return layer.linear(x) * scale


def in_half_precision(layer, x, shared):
    with torch.autocast("cpu", torch.bfloat16):
        return layer.linear(x).float()


def breaks_graph(layer, x, shared):
    return layer.linear(x) if x.sum() > 0 else layer.linear(-x)


def fails_and_goes_on(layer, x, shared):
    try:
        return layer.linear(x) * shared[layer.index]
    except KeyError:
        return x.sin()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return -grad


def index(i):
    return {"index": i}


def buffer(i):
    return {"seen": nn.Buffer(torch.zeros(4))}


PROGRAMS = {
    "own counter": (counts_itself, lambda i: {"count": 0}, None),
    "shared counter": (counts_in_argument, index, Holder(count=0)),
    "appends": (appends, index, []),
    "writes a buffer": (writes_buffer, buffer, None),
    "replaces a buffer": (replaces_tensor, buffer, None),
    "writes an argument": (writes_argument, index, [torch.zeros(4)]),
    "writes its row": (writes_row, index, [torch.zeros(DEPTH, 4)]),
    "writes its slot": (writes_slot, index, [torch.zeros(4)] * DEPTH),
    "hands on": (hands_on, index, Holder(last=torch.zeros(4))),
    "index in a branch": (lambda layer, x, _: layer.linear(x) if layer.index % 3 else x.sin(), index, None),
    "writes its input": (lambda layer, x, _: x.add_(layer.linear(x)), index, None),
    "returns its input": (lambda layer, x, _: x, index, None),
    "returns a view": (lambda layer, x, _: x.t().t(), index, None),
    "other strides": (lambda layer, x, _: layer.linear(x).t().contiguous().t() + x.stride(0), index, None),
    "constant tensor": (lambda layer, x, _: layer.linear(x) * torch.tensor([1.0, 2, 3, 4]), index, None),
    "dropout": (lambda layer, x, _: F.dropout(layer.linear(x)), index, None),
    "python's random": (lambda layer, x, _: layer.linear(x) + random.random(), index, None),
    "batch norm": (lambda layer, x, _: layer.norm(layer.linear(x)), lambda i: {"norm": nn.BatchNorm1d(4)}, None),
    "graph break": (breaks_graph, index, None),
    "exception": (fails_and_goes_on, index, {0: 2, 2: 3}),
    "autocast": (in_half_precision, index, None),
    "cond": (lambda layer, x, _: torch.cond(x.sum() > 0, layer.linear, torch.sin, (x,)), index, None),
}
TRAINED = {
    "no_grad": turns_gradients_off,
    "detach": lambda layer, x, _: layer.linear(x.detach()) + x,
    "needs a gradient": lambda layer, x, _: layer.linear(x) + x.requires_grad + x.is_leaf,
    "custom backward": lambda layer, x, _: Reversed.apply(layer.linear(x)),
    "checkpoint": lambda layer, x, _: torch.utils.checkpoint.checkpoint(layer.linear, x, use_reentrant=False),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_effects_are_those_of_eager(name):
    body, attributes, shared = PROGRAMS[name]
    same_as_eager(Stack(body, attributes), copy.deepcopy(shared))


@pytest.mark.parametrize("name", TRAINED)
def test_gradients_are_those_of_eager(name):
    same_as_eager(Stack(TRAINED[name]), grad=True)


def test_a_layer_that_writes_a_buffer_is_reused():
    assert same_as_eager(Stack(writes_buffer, buffer)).traced == 1


def test_a_layer_that_changes_an_object_says_so():
    tally = same_as_eager(Stack(appends), [])
    assert tally.reused == 0
    assert "changes" in tally.reason


class Slots:
    """State for each layer, which it reaches through `update`."""

    def __init__(self, behaviour, rows=None):
        self.behaviour, self.count = behaviour, 0
        self.rows = rows or [torch.full((4,), each + 1.0) for each in range(DEPTH)]

    def update(self, value, index, **options):
        return self.behaviour(self, value, index, **options)

    def total(self):
        return sum(each.sum() for each in self.rows)


def stores(slots, value, index):
    return slots.rows[index].add_(value.sum(0))


def grows(slots, value, index):
    slots.rows[index] = torch.cat([slots.rows[index].view(-1, 4), value]).clone()
    slots.count += 1
    return slots.rows[index]


def refuses_one(slots, value, index):
    if index == 2:
        raise IndexError
    return value * 2


def notes(slots, value, index, log):
    log.append(index)
    return value * 2


def updates(layer, x, slots):
    kept = slots.update(layer.linear(x), layer.index)
    return x + kept.mean(0) / len(kept)


def reads_slots_too(layer, x, slots):
    return updates(layer, x, slots) + slots.count


def calls_another_method(layer, x, slots):
    return updates(layer, x, slots) + slots.total() / 100


def reads_index_too(layer, x, slots):
    return updates(layer, x, slots) + layer.index


def reads_index_first(layer, x, slots):
    return updates(layer, x + layer.index, slots)


def keeps_index(layer, x, slots):
    index = layer.index
    return slots.update(x, index) + x + index


def goes_on_after_a_refusal(layer, x, slots):
    try:
        return updates(layer, x, slots)
    except IndexError:
        return x.sin()


def passes_a_log(layer, x, slots):
    log = []
    return slots.update(layer.linear(x), layer.index, log=log) + log[0]


def updates_without_gradients(layer, x, slots):
    with torch.no_grad():
        kept = slots.update(layer.linear(x), layer.index)
    return kept + layer.linear(x)


def compares_result(layer, x, slots):
    value = layer.linear(x)
    return x + (slots.update(value, layer.index) is value)


ambient = Holder(gain=1)


def sets_for_a_while(layer, x, slots):
    before, ambient.gain = ambient.gain, 3
    result = updates(layer, x, slots)
    ambient.gain = before
    return result


INDEXED = {
    "uses the index": (updates, lambda slots, value, index: value * index, 1),
    "writes in place": (updates, stores, 1),
    "grows": (updates, grows, 1),
    "hands it back": (updates, lambda slots, value, index: value, 1),
    "one shape differs": (updates, lambda slots, value, index: value[: 1 + (index == 2)] * 2, DEPTH),
    "one constant differs": (lambda layer, x, slots: x + slots.update(x, layer.index), lambda s, v, i: i // 2, DEPTH),
    "one is written": (updates, lambda slots, value, index: value.mul_(2) + 1 if index == 2 else value + 1, DEPTH),
    "one is handed back": (compares_result, lambda slots, value, index: value if index == 2 else value * 1, DEPTH),
    "one is refused": (goes_on_after_a_refusal, refuses_one, DEPTH),
    "state is read": (reads_slots_too, grows, DEPTH),
    "state is read by a method": (calls_another_method, stores, DEPTH),
    "index is read": (reads_index_too, stores, DEPTH),
    "index is read first": (reads_index_first, stores, DEPTH),
    "index is kept": (keeps_index, stores, DEPTH),
    "a list is changed": (passes_a_log, notes, DEPTH),
    "grad mode": (updates_without_gradients, lambda slots, value, index: value * 2 + torch.is_grad_enabled(), 1),
    "a global is set": (sets_for_a_while, lambda s, value, index: value * (ambient.gain if index > 1 else 1), DEPTH),
}


@pytest.mark.parametrize("name", INDEXED)
def test_layers_that_pass_their_index_to_an_object(name):
    body, behaviour, traced = INDEXED[name]
    tally = same_as_eager(
        Stack(body, index),
        Slots(behaviour),
        change=traced == 1 and (lambda model: setattr(model.layers[2], "index", 0)),
    )
    assert tally.traced == traced, tally


class Signed(Holder):
    def update(self, value, index, options):
        return value * index * (1 if options["keeps_sign"] else -1)


@pytest.mark.parametrize(("odd_one", "traced"), [(None, 1), (2, 2)])
def test_a_flag_that_is_only_passed_on_with_the_index(odd_one, traced):
    def body(layer, x, cache):
        return x + cache.update(layer.linear(x), layer.index, {"keeps_sign": layer.keeps_sign})

    model = Stack(body, lambda i: {"index": i, "keeps_sign": i != odd_one})
    tally = same_as_eager(model, Signed(), change=lambda stack: setattr(stack.layers[3], "keeps_sign", False))
    assert (tally.traced, tally.reused) == (traced, DEPTH - traced)


class Pair:
    """Two sets of slots behind one object, as an encoder-decoder's cache has."""

    def __init__(self, behaviour=stores, odd=None):
        self.first, self.second = Slots(behaviour), Slots(stores)
        self.done = {each: each == odd for each in range(DEPTH)}
        self.boxes = [Holder(row=torch.full((4,), each + 2.0)) for each in range(DEPTH)]

    def swap(self, index):
        self.first, self.second = (self.second, self.first) if index == 2 else (self.first, self.second)

    def state(self):
        return self.first.rows, self.second.rows, self.done


def crosses(layer, x, pair):
    slots = pair.first
    if not pair.done.get(layer.index):
        x = updates(layer, x, slots)
        pair.done[layer.index] = True
    return x + pair.boxes[layer.index].row * slots.rows[layer.index].tanh()


def counts_done(layer, x, pair):
    return crosses(layer, x, pair) + sum(pair.done.values())


def reads_the_other(layer, x, pair):
    return crosses(layer, x, pair) + pair.first.rows[0] + pair.second.rows[0]


def swaps(layer, x, pair):
    pair.swap(layer.index)
    return updates(layer, x, pair.first)


def keeps_box(layer, x, pair):
    box = pair.boxes[layer.index]
    return x + box.row


class Passes(nn.Module):
    def forward(self, x, slots, index):
        return slots.update(x, index)


def through_a_part(layer, x, pair):
    return x + layer.part(layer.linear(x), pair.first, layer.index)


class Swapping(Stack):
    def forward(self, x, pair):
        for position, layer in enumerate(self.layers):
            pair.swap(position)
            x = layer(x, pair)
        return x


NESTED = {
    "subscripts": (Stack, crosses, {}, True),
    "through a part": (Stack, through_a_part, {}, True),
    "one is done already": (Stack, crosses, {"odd": 2}, False),
    "the dict is read whole": (Stack, counts_done, {}, False),
    "the inner object is read": (Stack, reads_the_other, {}, False),
    "a call swaps the objects": (Stack, swaps, {}, False),
    "the caller swaps the objects": (Swapping, crosses, {}, False),
    "an item is an object": (Stack, keeps_box, {}, False),
}


@pytest.mark.parametrize("name", NESTED)
def test_layers_that_reach_their_state_through_an_argument(name):
    kind, body, options, is_reused = NESTED[name]
    model = kind(body, lambda i: {"index": i, "part": Passes()})
    tally = same_as_eager(model, Pair(**options), change=is_reused and (lambda m: setattr(m.layers[2], "index", 0)))
    assert (tally.traced == 1) == is_reused, tally


def test_such_layers_start_warm():
    model, x = Stack(crosses, index), torch.ones(3, 4)
    for is_warm in (False, True):
        fast, pairs = fg.compile(model, fg.Backend(compiler="eager", tune=False)), (Pair(), Pair())
        with torch.no_grad():
            torch.testing.assert_close([fast(x, pairs[0]), pairs[0].state()], [model(x, pairs[1]), pairs[1].state()])
        assert [start.warm for start in fg.starts(fast)] == [is_warm], fg.starts(fast)


def test_gradients_pass_through_such_a_call():
    same_as_eager(Stack(updates, index), Slots(lambda slots, value, index: value * index), grad=True)
    same_as_eager(
        Stack(updates_without_gradients, index), Slots(lambda s, v, i: v * torch.is_grad_enabled()), grad=True
    )


def two_weights(layer, x, shared):
    return layer.other(layer.linear(x)) + (layer.other is layer.linear) + 2 * (layer.other.bias is layer.linear.bias)


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("tie", ["module", "weight", "layers"])
def test_tied_weights(tie, at):
    model = Stack(two_weights, lambda i: {"other": nn.Linear(4, 4)})
    layer = model.layers[at]
    if tie == "module":
        layer.other = layer.linear
    elif tie == "weight":
        layer.other.bias = layer.linear.bias
    else:
        layer.linear.weight = model.layers[1].linear.weight
    same_as_eager(model, grad=True)


def test_one_layer_that_is_called_again_and_again():
    model = Stack(writes_buffer, buffer)
    model.layers = nn.ModuleList([model.layers[0]] * DEPTH)
    assert same_as_eager(model).traced == 1


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("part", [lambda layer: layer, lambda layer: layer.linear.weight], ids=["layer", "weight"])
def test_a_layer_that_knows_itself_by_identity(part, at):
    model = Stack(lambda layer, x, shared: layer.linear(x) + (part(layer) is shared.special[0]))
    chosen = nn.Module()
    chosen.special = [part(model.layers[at])]
    same_as_eager(model, chosen)


class Meddler(Stack):
    def __init__(self, meddle):
        super().__init__(lambda layer, x, shared: layer.linear(x) * layer.gain * shared.gain, lambda i: {"gain": 1})
        self.meddle = meddle

    def forward(self, x, shared):
        for position, layer in enumerate(self.layers):
            x = self.meddle(position, layer, x, shared)
        return x


def sets_layer(position, layer, x, shared):
    if position == 2:
        layer.gain = 3
    return layer(x, shared)


def sets_argument(position, layer, x, shared):
    shared.gain = position + 1
    return layer(x, shared)


def autocasts_one(position, layer, x, shared):
    with torch.autocast("cpu", torch.bfloat16, enabled=position == 2):
        result = layer(x, shared)
    return result.float() * result.element_size()


def passes_new_object(position, layer, x, shared):
    return layer(x, Holder(gain=position + 1))


def passes_tensor(position, layer, x, shared):
    return layer(x, Holder(gain=x))


@pytest.mark.parametrize("meddle", [sets_layer, sets_argument, autocasts_one, passes_new_object, passes_tensor])
def test_what_the_caller_changes_between_layers_is_seen(meddle):
    same_as_eager(Meddler(meddle), Holder(gain=1))


level = 0


class ThroughGlobal(Stack):
    def forward(self, x, shared):
        global level
        for position, layer in enumerate(self.layers):
            level = position
            x = layer(x, shared)
        return x


def test_a_global_that_changes_between_layers_is_seen():
    same_as_eager(ThroughGlobal(lambda layer, x, _: layer.linear(x) + level))


class Ambient(nn.Module):
    def forward(self, x):
        return x * ambient.gain


class SetsAmbient(Stack):
    def forward(self, x, shared):
        x = self.layers[0].inner(x)
        for position, layer in enumerate(self.layers):
            if position == 2:
                ambient.gain = 2
            x = layer(x, shared)
        ambient.gain = 1
        return x


def test_what_a_copied_part_of_a_layer_reads_is_seen():
    same_as_eager(SetsAmbient(lambda layer, x, _: layer.inner(x), lambda i: {"inner": Ambient()}))


def test_a_cell_that_changes_between_layers_is_seen():
    count = 0

    def counts(layer, x, shared):
        nonlocal count
        count = (count + 1) % DEPTH
        return layer.linear(x) + count

    same_as_eager(Stack(counts))


@pytest.mark.parametrize("grad", [False, True])
def test_rules_match_as_with_the_backend_alone(grad):
    model, seen = tiny.Transformer(layers=3), []
    for compiler in (fg.compile, lambda model, backend: torch.compile(model, backend=backend)):
        watch = Watch()
        with torch.set_grad_enabled(grad):
            compiler(model, fg.Backend(compiler="eager", tune=False).replace(observer=watch))(*tiny.ids())
        seen.append((watch.sites, watch.unique, Counter(map(fg.graph.op_name, watch.finals[0].graph.nodes))))
    assert seen[0] == seen[1]
    assert seen[0][0]["attention"] == 3


def test_a_size_among_the_arguments():
    class Model(Stack):
        def forward(self, x, shared):
            return super().forward(x, {"shape": x.shape, "pair": torch.Size([2, 2])})

    assert same_as_eager(Model(lambda layer, x, shared: layer.linear(x).view(shared["shape"]))).reused


@pytest.mark.parametrize(
    "make", [lambda: (each for each in range(DEPTH)), lambda: iter(range(DEPTH)), lambda: map(abs, range(DEPTH))]
)
def test_layers_that_take_their_turn_at_an_iterator(make):
    class Model(Stack):
        def forward(self, x, shared):
            return super().forward(x, make())

    assert not same_as_eager(Model(lambda layer, x, steps: layer.linear(x) + next(steps))).reused


def sets_attribute(layer, x, shared):
    result = layer.linear(x) * getattr(x, "scale", 1.0)
    result.scale = 2.0
    return result


def test_python_attributes_on_tensors():
    class Model(Stack):
        def forward(self, x, shared):
            for at, layer in enumerate(self.layers):
                x = x.sin()
                if at == 2:
                    x.scale = 3.0
                x = layer(x, shared)
            return x

    same_as_eager(Stack(sets_attribute))
    same_as_eager(Model(lambda layer, x, _: layer.linear(x) * getattr(x, "scale", 1.0)))


def constantly(value):
    return torch.compiler.assume_constant_result(lambda: value)


@pytest.mark.parametrize(
    ("use", "usual", "odd"),
    [
        (lambda pool, x: x + pool(x[None], 1).sum(), F.max_pool1d, F.adaptive_max_pool1d),
        (lambda f, x: f(x), *(torch.compiler.allow_in_graph(scaled_by(each)) for each in (2, 3))),
        (lambda amount, x: x + amount(), constantly(1), constantly(2)),
    ],
)
def test_functions_that_dynamo_does_not_open(use, usual, odd):
    same_as_eager(
        Stack(lambda layer, x, _: use(layer.value, layer.linear(x)), lambda i: {"value": odd if i == 2 else usual})
    )
