"""The HTML report, in headless Chromium where there is one."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from testing.small_model import build, check, innocents, rms_norm

import fxgraft as fg
from fxgraft.observer import Where
from fxgraft.report.records import Part

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = """</script></style></pre><img src=x onerror="document.title='run'">{{ 7 * 7 }}"""
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--allow-file-access-from-files", "--window-size=1300,900"),
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
FRAME = """<!doctype html><meta charset="utf-8"><pre></pre><script>
function look(frame) {
  const page = frame.contentDocument, all = (selector, under = page) => [...under.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((each) => each.textContent.trim().replace(/\\s+/g, " "));
  document.querySelector("pre").textContent = JSON.stringify((() => { %s })());
}
</script><iframe src="the%%20report.html" width="1280" height="800" onload="look(this)"></iframe>"""


@pytest.fixture
def browse(tmp_path):
    """Opens a report, and gives what a script returns that looks at it as `page`."""
    if CHROMIUM is None:
        pytest.skip("there is no chromium on PATH")

    def browse(report, script):
        report.to_html(tmp_path / "the report.html")
        (tmp_path / "frame.html").write_text(FRAME % script, encoding="utf-8")
        profile, address = f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "frame.html").as_uri()
        ended = subprocess.run([CHROMIUM, *FLAGS, profile, "--dump-dom", address], capture_output=True, timeout=120)
        return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", ended.stdout.decode(), re.S)[1]))

    return browse


class OnlyProducts:
    def supports(self, node):
        return fg.graph.is_call(node, "aten::mm")

    def compile(self, module, inputs):
        return module


@pytest.fixture(scope="module")
def report():
    def reverses_a_product(graph):
        node = fg.graph.find(graph, "aten::mul")
        node.args = node.args[::-1]

    wrong = fg.Rule(fg.patterns.rms_norm, lambda x, weight, eps: rms_norm(x, weight, 0.1), name=MARKUP)
    shy = fg.Rule(lambda x: x.exp() + x, lambda x: x, name="shy")
    passes = [wrong, innocents()[0], shy, reverses_a_product]
    backend = fg.Backend(passes, compiler="eager", tune=False, offload=fg.Offload(OnlyProducts(), min_block_size=1))
    return replace(fg.check(*build(layers=3), backend=backend), name=MARKUP)


def test_the_page_needs_no_other_file_and_holds_names_as_text(report, tmp_path):
    replace(report, notes=["a file named \udcff"]).to_html(str(tmp_path / "report.html"))
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search(r"https?:|<link|<img|@import|<\w+[^<>]* src=", page)
    assert MARKUP not in page and MARKUP in html.unescape(page)


def test_what_the_page_shows(report, browse):
    seen = browse(
        report,
        """
        all("details").forEach((each) => (each.open = true));
        const apart = (a, b) => a.right <= b.left || b.right <= a.left || a.bottom <= b.top || b.bottom <= a.top;
        const boxes = all("figure rect").map((each) => each.getBoundingClientRect());
        const seen = {
          title: page.title, images: all("img").length, verdict: texts("#verdict"), blamed: texts(".blamed b"),
          repro: page.getElementById("repro").textContent, headings: texts("#map thead th"),
          rows: texts("#map .label"), swiglu: all("#map .sites tr:last-child td").map((each) => each.textContent),
          drawn: all("figure").map((each) => all("text:not(.detail)", each).map((text) => text.textContent)),
          tidy: boxes.every((a) => a.width > 20 && boxes.every((b) => a === b || apart(a, b))),
          modules: texts("#rules .modules code"), sources: texts("#rules .source"), misses: texts("#refusals th"),
          kept: texts("#kept th"), stages: texts("#time th"), added: texts("#passes .added"),
          fits: page.documentElement.scrollWidth <= frame.clientWidth,
        };
        page.getElementById("filter").value = "SWIGLU layers.2";
        page.getElementById("filter").dispatchEvent(new Event("input"));
        return { ...seen, filtered: texts("#rules .item:not([hidden]) b") };
        """,
    )
    assert (seen["title"], seen["images"]) == (f"Failed: {MARKUP}", 0)
    assert (seen["verdict"], seen["blamed"], seen["repro"]) == (["failed"], [MARKUP], report.blame.repro)
    assert seen["headings"] == ["layers", "(top)", "0", "1", "2"] and seen["swiglu"] == ["1", "1", "1", ""]
    assert {"swiglu 3", "piece", "OnlyProducts", "PyTorch"} <= {*seen["rows"], *(e.split()[0] for e in seen["rows"])}
    assert len(seen["drawn"]) == 4 and "silu" in seen["drawn"][2] and "small::swiglu" in seen["drawn"][3]
    assert seen["tidy"] and seen["fits"]
    assert "layers.2.norm" in seen["modules"] and re.match(r"small_model\.py:\d+ return weight", seen["sources"][0])
    assert seen["misses"] == ["shy"] and "aten::tanh" in seen["kept"] and len(seen["added"]) == 1
    assert {"lower", "rewrite", "offload", "compile"} <= set(seen["stages"])
    assert seen["filtered"] == ["swiglu"]


def test_a_model_of_ten_thousand_nodes_opens_at_once(report, browse):
    """What is laid out at first does not grow with the model."""
    graph, places = torch.fx.Graph(), [f"layers.{index}.norm" for index in range(2500)]
    node = graph.placeholder("x")
    for place in places * 4:
        node = graph.call_function(torch.ops.aten.sin.default, (node,))
        node.meta["nn_module_stack"] = {place: (place, None)}
    graph.output(node)
    module = torch.fx.GraphModule({}, graph)
    large = replace(
        report,
        graphs=[fg.testing.GraphRecord(module, module, module)],
        sites=[replace(report.sites[0], where=Where(place, "model.py", 7, "norm(x)")) for place in places],
        piece_map=[Part(f"piece {index % 500}", 4, {place: 4}) for index, place in enumerate(places)],
    )
    seen = browse(
        large,
        """return {
          shown: all("body *").filter((each) => each.checkVisibility()).length, modules: texts("#rules .modules code"),
          mapped: texts("#map .sites td").reduce((sum, each) => sum + Number(each), 0),
        };""",
    )
    assert seen["shown"] < 2000 and seen["modules"] == places and seen["mapped"] == 2500


def test_a_check_that_compiled_nothing_has_a_page(tmp_path):
    check(lambda x: x, (torch.ones(2),)).to_html(tmp_path / "report.html")
    assert "Nothing was compiled" in (tmp_path / "report.html").read_text(encoding="utf-8")
