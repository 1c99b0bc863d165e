"""Running rules on a plain function without Dynamo, which would be most of a sweep's time."""

from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext
from watching import Watch

from fxgraft._torch import fakes
from fxgraft.lower.tracing import DEFAULT, trace
from fxgraft.rewrite import name_passes, run_passes


def rewritten(program, args, rules, dynamic_dim=None):
    """Return the program, which gives one tensor, with the rules applied, and the `Watch` that holds its graph."""
    mode, watch = fakes.new_mode(), Watch()
    examples = [fakes.fresh(arg, mode) if dynamic_dim is None else _dynamic(arg, dynamic_dim, mode) for arg in args]
    module = trace(program, examples, mode, DEFAULT).module
    run_passes(name_passes(rules), module.graph, watch)
    module.recompile()
    watch.finals.append(module)
    return (lambda *values: module(*values)[0]), watch


def _dynamic(tensor, dim, mode):
    kinds = [DimDynamic.DUCK if at == dim else DimDynamic.STATIC for at in range(tensor.dim())]
    return mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(kinds))
