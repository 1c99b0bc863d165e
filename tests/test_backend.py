import copy
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from tiny import Transformer, ids
from torch._inductor import config
from watching import Watch, agrees, barrier, tensors

import fxgraft as fg
from fxgraft.rewrite import PassError


@fg.op("backend::swiglu")
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


SWIGLU = fg.Rule(fg.patterns.swiglu, swiglu)


def test_the_default_backend_by_name():
    model, args = Transformer(layers=2), ids()
    with torch.inference_mode():
        torch.testing.assert_close(torch.compile(model, backend="fxgraft")(*args), model(*args))


def test_post_grad_passes_run_beside_the_users_hook_and_turn_sharing_off():
    order = []
    with torch.no_grad():
        watch = agrees(
            Transformer(layers=3),
            ids(),
            compiler="inductor",
            post_grad_passes=[SWIGLU, lambda graph: order.append(len(fg.graph.find_all(graph, swiglu)))],
            inductor_config={"post_grad_custom_post_pass": lambda graph: order.append("hook")},
        )
    assert (watch.count, len(watch.pieces), order) == (3, 1, ["hook", 3])
    assert config.post_grad_custom_post_pass is None


def test_mode_and_options_reach_inductor():
    seen = []
    backend = fg.Backend(
        post_grad_passes=[lambda graph: seen.append((config.max_fusion_size, config.unroll_reductions_threshold))],
        inductor_config={"max_fusion_size": 7},
        cache=False,
    )
    torch.compile(lambda x: x.view(-1) + 1, backend=backend, options={"unroll_reductions_threshold": 3})(torch.ones(2))
    assert seen == [(7, 3)]
    assert config.max_fusion_size != 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compiler": "indcutor"}, "'inductor', 'eager' or a function"),
        ({"compiler": "eager", "post_grad_passes": [SWIGLU]}, "need compiler='inductor'"),
        ({"inductor_config": {"no_such_option": 1}}, "no_such_option"),
        ({"inductor_config": {"freezing": True}}, "freezing is not supported"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fg.Backend(**options)


def test_freezing_for_the_whole_process_is_refused_unless_the_backend_opts_out():
    model, x = torch.nn.Linear(2, 2), torch.ones(2, 2)
    with config.patch(freezing=True), torch.no_grad():
        with pytest.raises(RuntimeError, match="freezing is not supported"):
            fg.compile(model)(x)
        compiled = fg.compile(model, fg.Backend(inductor_config={"freezing": False}))
        for _ in range(2):
            torch.testing.assert_close(compiled(x), model(x))
            model.weight.add_(1)


def test_a_copy_of_a_backend_works_and_compiles_nothing_anew():
    watch = Watch()
    backend = fg.Backend([SWIGLU], compiler="eager", split_at=[barrier]).replace(observer=watch)

    def program(x):
        return F.silu(x) * x

    for each in (backend, copy.deepcopy(backend)):
        torch.testing.assert_close(torch.compile(program, backend=each)(torch.ones(3)), program(torch.ones(3)))
    assert (watch.graphs, watch.count) == (1, 1)


def test_a_pass_that_raises_is_named_and_leaves_no_state():
    def broken(graph):
        raise KeyError("missing")

    before = config.get_config_copy(), torch.compiler.config.cache_key_tag, torch.is_grad_enabled()
    for options in ({"passes": [broken]}, {"post_grad_passes": [broken]}):
        with pytest.raises(Exception, match=f"{PassError.__name__}: The pass broken failed with KeyError"):
            agrees(lambda x: x + 1, tensors((2,)), compiler="inductor", **options)
    assert before == (config.get_config_copy(), torch.compiler.config.cache_key_tag, torch.is_grad_enabled())


def test_without_a_cpp_compiler(tmp_path):
    rule = fg.Rule(lambda x: x.sin(), lambda x: x.cos())
    options, x = {"cache": tmp_path, "inductor_config": {"cpp.cxx": ("no-such-compiler",)}}, torch.randn(3)
    fast = fg.compile(lambda x: x.sin() + 1, fg.Backend([rule], **options))
    torch.testing.assert_close(fast(x), x.cos() + 1)
    assert "eager compiler, as Inductor needs a C++ compiler" in fg.starts(fast)[0].not_stored
    assert not list(tmp_path.glob("start/*"))
    with pytest.raises(Exception, match=r"needs a C\+\+ compiler"):
        fg.compile(lambda x: x.sin(), fg.Backend(post_grad_passes=[rule], **options))(x)


def test_two_backends_in_several_threads():
    models, args = [Transformer(layers=2), Transformer(layers=3)], ids()
    watches = [Watch(), Watch()]
    backends = [fg.Backend([SWIGLU], compiler="eager"), fg.Backend(compiler="eager")]
    compiled = [
        torch.compile(m, backend=b.replace(observer=w)) for m, b, w in zip(models, backends, watches, strict=True)
    ]
    results = {}

    def work(index):
        with torch.no_grad():
            results[index] = [compiled[index % 2](*args) for _ in range(5)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    for index in range(4):
        torch.testing.assert_close(results[index], [models[index % 2](*args)] * 5)
    assert [set(each.sites) for each in watches] == [{"swiglu"}, {"rms_norm", "attention"}]


def test_inductor_with_one_compile_thread():
    """It is the default on a machine with one core. The number is new, so that no cache has the kernel."""
    number, x = time.time_ns() % 10**9 / 10**9, torch.ones(64)
    fast = fg.compile(lambda x: x * 3 + number)
    with torch._inductor.config.patch(compile_threads=1):
        torch.testing.assert_close(fast(x), x * 3 + number)
