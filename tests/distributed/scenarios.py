"""What each of two ranks runs under torchrun. A scenario asserts; its outcome goes to FOLDER/RANK.json."""

import copy
import datetime
import functools
import json
import sys
import time
import traceback
from pathlib import Path

import tiny
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from mocks import Mock
from torch.nn.parallel import DistributedDataParallel
from watching import Watch, agrees, barrier, tensors

import fxgraft as fg
from fxgraft.cache.store import Cache

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function


def summed(x):
    return functional.all_reduce(x, "sum", dist.group.WORLD)


def summed_in_place(x):
    total = x.clone()
    dist.all_reduce(total)
    return total


def add_norm(reduce):
    def reduce_add_norm(x, residual, weight, eps):
        total = reduce(x) + residual
        return weight * (total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + eps)), total

    return reduce_add_norm


@fg.op("ranks::reduce_add_norm", fake=lambda x, residual, weight, eps: (x.new_empty(x.shape), x.new_empty(x.shape)))
def fused(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    total = summed_in_place(x) + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


@fg.op("ranks::total", fake=lambda x: x.new_empty(x.shape))
def total(x: torch.Tensor) -> torch.Tensor:
    return summed_in_place(x)


@functools.cache
def rule(reduce=summed):
    return fg.Rule(add_norm(reduce), fused, example=(*tensors((2, 8), (2, 8), (8,)), 1e-5))


def own(*shapes, **options):
    torch.manual_seed(dist.get_rank())
    return tensors(*shapes, **options)


@scenario
def either_spelling_of_all_reduce_matches_the_other(folder):
    for in_rule in (summed, summed_in_place):
        for in_model in (summed, summed_in_place):
            args = (*own((3, 5, 8), (3, 5, 8), (8,)), 1e-6)
            watch = agrees(add_norm(in_model), args, passes=[rule(in_rule)])
            assert watch.count == 1, (in_rule, in_model, watch.reasons)
            assert not watch.calls("_c10d_functional::all_reduce")


@scenario
def another_reduction_or_group_does_not_match(folder):
    pair = dist.new_group([0, 1])
    for reduce in (
        lambda x: functional.all_reduce(x, "max", dist.group.WORLD),
        lambda x: functional.all_reduce(x, "sum", pair),
    ):
        assert agrees(add_norm(reduce), (*own((2, 8), (2, 8), (8,)), 1e-6), passes=[rule()]).count == 0


@scenario
def a_rule_does_not_move_a_collective_past_another(folder):
    def program(x, y, residual, weight):
        first, second = summed(x), summed(y)
        first = first + residual
        return weight * (first * torch.rsqrt(first.pow(2).mean(-1, keepdim=True) + 1e-6)), first, second + 1

    passes = [rule()] if dist.get_rank() == 0 else []
    agrees(program, own((2, 8), (2, 8), (2, 8), (8,)), passes=passes)


def uneven(reduce):
    """Only rank 0 has work before the first collective, so only it would gain from running the second sooner."""
    rank = dist.get_rank()

    def program(x, y, weight):
        if rank == 0:
            x = barrier(x.sin().cos().exp()).sin().cos().exp()
        first, _ = add_norm(reduce)(x, x, weight, 1e-6)
        return first.tanh().sin().exp(), reduce(y).tanh().sin().exp()

    return program


@scenario
def collectives_keep_their_order(folder):
    offloads = [fg.Offload(Mock(), strategy=each) for each in ("fast", "global")]
    for reduce, passes in ((summed, []), (summed_in_place, [rule()]), (total, [])):
        for options in ({"split_at": [barrier]}, *({"offload": each} for each in offloads)):
            watch = agrees(uneven(reduce), own((4, 8), (4, 8), (8,)), passes=passes, **options)
            assert watch.count == len(passes)


@scenario
def a_fused_collective_runs_though_its_result_is_unused(folder):
    rank = dist.get_rank()

    def program(x, weight):
        normed, _ = add_norm(summed)(x, x.sin(), weight, 1e-6)
        return summed(x.cos()) + (normed if rank == 0 else 1)

    agrees(program, own((4, 8), (8,)), passes=[rule()], offload=fg.Offload(Mock(), min_block_size=1))


@scenario
def a_fused_collective_stays_outside_the_pieces(folder):
    watch = agrees(uneven(summed), own((4, 8), (4, 8), (8,)), passes=[rule()])
    assert watch.calls(fused)
    assert not any(fg.graph.find(piece.graph, fused) for piece in watch.pieces)


@scenario
def a_collective_can_be_named_in_split_at(folder):
    watch = agrees(lambda x: summed_in_place(x.sin()).cos(), own((4, 8)), split_at=[dist.all_reduce])
    assert len(watch.calls(functional.all_reduce)) == 1 and len(watch.pieces) == 2
    assert not any(fg.graph.find(piece.graph, dist.all_reduce) for piece in watch.pieces)


@scenario
def gradients_pass_through_a_fused_collective(folder):
    args = (*own((2, 8), (2, 8), (8,), requires_grad=True), 1e-6)
    assert agrees(add_norm(summed), args, passes=[rule()]).count == 1


@scenario
def ranks_run_the_same_kernel_once(folder):
    calls = []

    @fg.op("ranks::contested", fake=lambda x: x.new_empty(x.shape))
    def contested(x: torch.Tensor) -> torch.Tensor:
        return summed_in_place(x)

    def kernel(slow_rank, x):
        calls.append(slow_rank)
        time.sleep(0.02 * (dist.get_rank() == slow_rank))
        return summed_in_place(x)

    contested.kernel("cpu")(lambda x: kernel(0, x))
    contested.kernel("cpu")(lambda x: kernel(1, x))
    (x,) = own((4, 8))
    result = torch.compile(lambda x: contested(x * 2), backend=fg.Backend(compiler="eager", cache=folder / "tuned"))(x)
    assert calls == [1]
    torch.testing.assert_close(result, summed_in_place(x * 2))


@scenario
def ranks_share_one_cache_folder(folder):
    class Shard(torch.nn.Linear):
        def forward(self, x):
            return summed(super().forward(x).tanh().sin() * (2 + rank)).sin().exp().neg()

    rank, (x,), model = dist.get_rank(), own((4, 8)), Shard(8, 8).requires_grad_(False)
    for options in ({}, {"offload": fg.Offload(fg.delegates.OnnxRuntime())}):
        for _ in ("cold", "warm"):
            torch.compiler.reset()
            compiled = fg.compile(model, fg.Backend(compiler="eager", cache=folder / "shared", **options))
            torch.testing.assert_close(compiled(x), model(x))
            dist.barrier()
    kinds = [entry.kind for entry in Cache.of(folder / "shared").entries()]
    assert kinds.count("onnx") == 3, kinds


class KnowsItsRank(torch.nn.Module):
    def forward(self, x):
        return x.sin() * (2 + dist.get_rank()) / dist.get_world_size()


@scenario
def a_warm_start_is_not_another_ranks(folder):
    """Dynamo takes the rank for a constant, and sets no guard on it."""
    model, (x,) = KnowsItsRank(), own((4, 8))
    for turn in (0, 1, 0):
        if turn == dist.get_rank():
            torch.compiler.reset()
            result = fg.compile(model, fg.Backend(compiler="eager", cache=folder / "turns"))(x)
        dist.barrier()
    torch.testing.assert_close(result, model(x))


@scenario
def check_runs_in_every_rank(folder):
    args = (*own((2, 8), (2, 8), (8,)), 1e-6)
    fg.check(add_norm(summed), args, backend=fg.Backend([rule()], compiler="eager"), expect=[fused]).assert_ok()
    wrong = fg.Rule(add_norm(summed), lambda x, residual, weight, eps: fused(x, x, weight, eps), example=rule().example)
    assert not fg.check(add_norm(summed), args, backend=fg.Backend([wrong], compiler="eager")).ok


@scenario
def data_parallel_trains_to_eagers_losses(folder):
    def losses(model):
        optimiser, seen = torch.optim.SGD(model.parameters(), lr=0.02), []
        torch.manual_seed(dist.get_rank())
        for _ in range(6):
            (ids,) = tiny.ids()
            loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            seen.append(loss.item())
        return seen

    def parallel():
        return DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1)

    torch.manual_seed(0)
    model = tiny.Transformer(layers=2, width=128)
    expected = losses(parallel())
    for compile_, options in ((torch.compile, {}), (fg.compile, {"offload": fg.Offload(Mock())})):
        torch.compiler.reset()
        watch = Watch()
        backend = fg.Backend(compiler="eager", cache=False, **options).replace(observer=watch)
        torch.testing.assert_close(losses(compile_(parallel(), backend=backend)), expected, rtol=1e-4, atol=1e-4)
        assert watch.graphs > 1


def main(folder, names):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    outcomes = {}
    for name in names or SCENARIOS:
        try:
            SCENARIOS[name](folder)
            outcomes[name] = "ok"
        except Exception:
            outcomes[name] = traceback.format_exc()
        (folder / f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
