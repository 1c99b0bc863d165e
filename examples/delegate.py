"""A delegate for a runtime that knows five ops. NumPy plays the runtime."""

import numpy as np
import torch

import fxgraft as fg

aten = torch.ops.aten
KERNELS = {
    aten.t.default: np.transpose,
    aten.addmm.default: lambda bias, a, b: bias + a @ b,
    aten.mul.Tensor: np.multiply,
    aten.relu.default: lambda x: np.maximum(x, 0),
    aten.sigmoid.default: lambda x: 1 / (1 + np.exp(-x)),
}


class NumPy:
    def supports(self, node):
        return node.target in KERNELS and not node.kwargs and node.meta["val"].dtype == torch.float32

    def compile(self, graph_module, example_inputs):
        for node in graph_module.graph.nodes:
            node.target = KERNELS.get(node.target, node.target)
        graph_module.recompile()
        return lambda *inputs: [torch.as_tensor(y) for y in graph_module(*(x.detach().numpy() for x in inputs))]


nn = torch.nn
model = nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4), nn.Softmax(-1))
with torch.no_grad():  # SiLU is decomposed into ops that NumPy has, and the softmax stays in PyTorch.
    report = fg.check(model, (torch.randn(5, 8),), backend=fg.Backend(compiler="eager", offload=fg.Offload(NumPy())))
print(report)
report.assert_ok()
assert [(block.name, block.ops) for block in report.blocks] == [("NumPy", 5), ("PyTorch", 1)]
