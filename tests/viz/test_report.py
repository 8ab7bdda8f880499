"""The report, read as text and driven in a browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

import vmp
from tests.benchmarks.harness import plain_fit
from tests.viz.graphs import HOSTILE, faithful, hostile, random_walk
from vmp.viz.text import visible

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync", "--window-size=1300,1000", "--virtual-time-budget=5000"]
FLAGS += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
needs_browser = pytest.mark.skipif(CHROMIUM is None, reason="no chromium on the PATH to open the report in")

# It acts as a user does: it clicks whatever lies at a node's place on the screen.
DRIVER = """
const faults = [];
addEventListener("error", (event) => faults.push(event.message));
const all = (selector) => [...document.querySelectorAll(selector)];
const lit = (mark) => all(`#graph .${mark}`).map((part) => part.getAttribute("aria-label") ?? part.id);
function click(name) {
  const node = all("#graph [role=button]").find((part) => part.getAttribute("aria-label") === name);
  node.scrollIntoView({block: "center", inline: "center"});
  const box = node.getBoundingClientRect();
  const target = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
  target.dispatchEvent(new MouseEvent("click", {bubbles: true}));
  return {text: document.querySelector("#belief").innerText, plots: all("#belief > :not([hidden]) svg").length};
}
function slide(step) {
  const input = document.querySelector("input[type=range]");
  input.value = step;
  input.dispatchEvent(new Event("input"));
  const status = document.querySelector("output").innerText;
  return {updated: lit("updated"), sending: lit("sending"), messages: lit("message"), status};
}
async function watch(milliseconds) {
  document.querySelector("button").click();
  await new Promise((done) => setTimeout(done, milliseconds));
  return document.querySelector("input[type=range]").value;
}
(async () => {
  const found = ACTIONS;
  const loaded = performance.getEntriesByType("resource").length;
  document.body.dataset.found = JSON.stringify({...found, faults, loaded, title: document.title});
})();
"""


def driven(fit, folder, actions):
    page = fit.report(folder / "report.html")
    driver = f"<script>{DRIVER.replace('ACTIONS', actions)}</script></body>"
    page.write_text(page.read_text("utf-8").replace("</body>", driver), "utf-8")
    command = [CHROMIUM, *FLAGS, f"--user-data-dir={folder / 'profile'}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True).stdout
    found = json.loads(html.unescape(re.search(r'<body data-found="([^"]*)"', dom)[1]))
    assert (found["faults"], found["loaded"], found["title"]) == ([], 0, "vmp report")
    return found


@needs_browser
def test_clicking_shows_a_belief_and_the_slider_replays_the_schedule(tmp_path):
    fit = plain_fit(faithful(), 10, schedule=vmp.schedules.Cyclic(["z", "weights", "mean"]))
    actions = (
        "{weights: click('weights'), factor: click('p(z)'), fifth: slide(5), start: slide(0), at: await watch(1500)}"
    )
    found = driven(fit, tmp_path, f"({actions})")
    means = [float(x.replace("−", "-")) for x in re.findall(r"weights\[\d\]\t(\S+)", found["weights"]["text"])]
    assert means == pytest.approx(fit["weights"].mean, rel=0.01) and found["weights"]["plots"] == 1
    assert "Categorical(probs=weights)" in found["factor"]["text"] and "weights[0]" not in found["factor"]["text"]
    fifth, edges = found["fifth"], list(fit.draw().diagram.edges)
    assert (fifth["updated"], sorted(fifth["sending"])) == (["weights"], ["p(weights)", "p(z)"])
    assert {edges[int(x[1:])][:2] for x in fifth["messages"]} == {("p(weights)", "weights"), ("weights", "p(z)")}
    assert "Update 5 of 30, in sweep 2" in fifth["status"]
    assert found["start"]["updated"] == found["start"]["messages"] == []
    assert found["at"] == "3"


@needs_browser
def test_hostile_names_stay_text_in_a_browser(tmp_path):
    actions = "({panels: replay.names.map(click), step: slide(2), tags: all('script, b:not(.key b), u').length})"
    found = driven(plain_fit(hostile(), 2), tmp_path, actions)
    assert set(map(visible, HOSTILE)) <= {panel["text"].split("\n")[0] for panel in found["panels"]}
    assert found["tags"] == 3  # the replay's data, the page's script and the driver


def test_the_page_refers_to_nothing_outside_itself(tmp_path):
    page = plain_fit(random_walk(40), 2).report(tmp_path / "report.html").read_text("utf-8")
    assert "://" not in page and "default-src 'none'" in page
    assert {target[:1] for target in re.findall(r'(?:href="|src="|url\()(?!data:)(.)', page)} == {"#"}
    assert "x0 … x39" in page


def test_a_posterior_with_no_run(tmp_path):
    page = vmp.Engine(faithful()).posterior().report(tmp_path / "report.html").read_text("utf-8")
    assert "no sweeps" in page and '"steps":[]' in page


def test_the_picture_does_not_print_the_rows_through_a_variable_that_follows_them(tmp_path):
    g = vmp.FactorGraph()
    row = g.plate("row", 3)
    g.add("y", vmp.Normal(g.add("truth", vmp.Normal(700, sd=1e4), row), sd=0.01), row, [731.41, 652.27, 689.53])
    fit = vmp.infer(g)
    assert "731.41" not in fit.report(tmp_path / "report.html").read_text("utf-8")
    assert "731.41" in fit.report(tmp_path / "report.html", rows=True).read_text("utf-8")
