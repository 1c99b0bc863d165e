"""A fully offloaded MiniLM beside a plain ONNX Runtime session of the exported model.

python benchmarks/offload_minilm.py

The export needs the package `onnxscript`.
"""

import logging
import statistics
import time
import warnings

import onnxruntime
import torch
import transformers

import fxgraft as fg

SHAPES = [(1, 32), (1, 128), (8, 128)]
SECONDS_A_SHAPE = 10


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def plain_session(model, inputs):
    exported = torch.onnx.export(model, inputs, dynamo=True, verbose=False).model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported, options, providers=["CPUExecutionProvider"])
    feed = {arg.name: tensor.numpy() for arg, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def offloaded(model, inputs, frozen):
    offload = fg.Offload(fg.delegates.OnnxRuntime(frozen_weights=frozen), require_full=True)
    compiled = torch.compile(model, backend=fg.Backend(compiler="eager", offload=offload), dynamic=False)
    return lambda: compiled(*inputs)


def medians(calls):
    """Return each call's median time. They take turns in bursts, with a pause in which threads stop spinning."""
    times = {name: [] for name in calls}
    end = time.perf_counter() + SECONDS_A_SHAPE
    while time.perf_counter() < end:
        for name, call in calls.items():
            time.sleep(0.1)
            call()
            for _ in range(8):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)
    print("batch x length, the median call, and its ratio to the plain session's")
    model = Encoder().eval()
    with torch.no_grad():
        for batch, length in SHAPES:
            torch.compiler.reset()
            inputs = torch.randint(1000, 20000, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
            inputs[1][-1, -length // 4 :] = 0
            calls = {
                "plain session": plain_session(Encoder().eval(), inputs),  # The export leaves NumPy views of weights.
                "frozen": offloaded(model, inputs, frozen=True),
                "live": offloaded(model, inputs, frozen=False),
            }
            for call in calls.values():
                torch.testing.assert_close(call(), model(*inputs), rtol=1e-3, atol=1e-4)
            times = medians(calls)
            for name, seconds in times.items():
                ratio = seconds / times["plain session"]
                print(f"{batch} x {length:<4} {name:14} {seconds * 1e3:8.2f} ms  {ratio:.2f}", flush=True)
