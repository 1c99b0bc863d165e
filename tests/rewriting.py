"""Running rules on a plain function without Dynamo, which would be most of a sweep's time."""

from watching import Watch

from fxgraft._torch import fakes
from fxgraft.lower.tracing import DEFAULT, trace
from fxgraft.rewrite import name_passes, run_passes


def rewritten(program, args, rules):
    """Return the program, which gives one tensor, with the rules applied, and the `Watch` that holds its graph."""
    mode, watch = fakes.new_mode(), Watch()
    module = trace(program, [fakes.fresh(arg, mode) for arg in args], mode, DEFAULT).module
    run_passes(name_passes(rules), module.graph, watch)
    module.recompile()
    watch.finals.append(module)
    return (lambda *values: module(*values)[0]), watch
