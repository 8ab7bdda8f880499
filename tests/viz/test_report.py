"""The report, read as text and driven in a browser."""

import re
from functools import cache

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import vmp
from tests.benchmarks.harness import plain_fit
from tests.viz.browser import CHROMIUM, Browser
from tests.viz.graphs import HOSTILE, faithful, hostile, random_walk
from vmp import models
from vmp.viz.text import visible


def mixed():
    rng, subject, days = np.random.default_rng(0), np.repeat(np.arange(30), 6), np.tile(np.arange(6.0), 30)
    y = 2e4 + 900 * days + 2000 * rng.normal(size=30)[subject] + 500 * days * rng.normal(size=30)[subject]
    X = pd.DataFrame({"days": days, "dose": rng.normal(size=180)})
    return vmp.infer(models.linear_mixed_model(X, y + 800 * rng.normal(size=180), {"who": subject}, {"who": days}))


def topics():
    rng = np.random.default_rng(0)
    counts = rng.poisson(40 * np.eye(2)[np.arange(20) % 2] @ rng.dirichlet(np.full(60, 0.2), 2))
    return vmp.infer(models.lda(pd.DataFrame(counts, columns=[f"w{i}" for i in range(60)]), 2))


def by_name(engine):
    return ["x59", "x0", "drift", *(f"x{t}" for t in range(1, 59))]


def grid():
    field = np.random.default_rng(0).normal(size=(120, 2))
    return plain_fit(
        models.markov_random_field(nx.grid_2d_graph(10, 12), field, 0.5), 1, schedule=few_sites, q="mean-field"
    )


def few_sites(engine):
    return [("state", [0, 13]), ("state", [119])]


FITS = {
    "unfinished": lambda: plain_fit(faithful(), 10, schedule=vmp.schedules.Cyclic(["z", "weights", "mean"])),
    "hostile": lambda: plain_fit(hostile(), 2),
    "chain": lambda: vmp.infer(random_walk(60), by_name, q="mean-field"),
    "mixed": mixed,
    "topics": topics,
    "grid": grid,
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(name):
        fit = FITS[name]()
        return fit, fit.report(tmp_path_factory.mktemp(name) / "report.html")

    return write


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("no chromium on the PATH to open the report in")
    yield (started := Browser(tmp_path_factory.mktemp("profile")))
    started.close()


@pytest.fixture
def visit(browser, written):
    def opened(name, *size, **options):
        fit, path = written(name)
        browser.open(path, *size, **options)
        return fit

    yield opened
    assert browser.faults() == [] and browser("performance.getEntriesByType('resource').length") == 0


def value(text):
    return float(text.replace("−", "-").replace(",", ""))


def shown(browser, where=".panel:not([hidden]) .numbers"):
    return {name: [value(x) for x in cells] for name, *cells in browser(f"cells({where!r})")}


def assert_as_summarised(rows, summary):
    for name, cells in rows.items():
        row = summary.loc[name]
        assert cells[:4] == pytest.approx(list(row[["mean", "sd", "lower", "upper"]]), abs=0.06 * row["sd"]), name


def test_a_click_shows_a_belief_and_the_slider_replays_the_schedule(browser, visit):
    fit = visit("unfinished")
    browser.choose("weights")
    assert [row[0] for row in shown(browser).values()] == pytest.approx(fit["weights"].mean, rel=0.01)
    assert browser("all('.panel:not([hidden]) svg').length") == 1
    browser.choose("p(z)")
    assert "Categorical(probs=weights)" in (text := browser("one('#belief').innerText")) and "weights[0]" not in text
    assert "Update 5 of 30, in sweep 2" in browser.slide(5)
    assert (browser.lit("updated"), sorted(browser.lit("sending"))) == (["weights"], ["p(weights)", "p(z)"])
    edges = list(fit.draw().diagram.edges)
    assert {edges[int(x[1:])][:2] for x in browser.lit("message")} == {("p(weights)", "weights"), ("weights", "p(z)")}
    browser.slide(0)
    assert browser.lit("updated") == browser.lit("message") == []
    browser.click("one('#play')")
    browser.until("one('#step').value > 1")


def test_each_update_shows_its_gain_and_is_marked_on_the_plots(browser, visit):
    fit = visit("unfinished")
    gains = [value(re.search(r"It gained (\S+) nats", browser.slide(step))[1]) for step in (4, 5, 6)]
    assert sum(gains) == pytest.approx(fit.trace[1] - fit.trace[0], rel=0.01) and len(set(gains)) == 3
    mark, points = browser(
        "[box(one('svg[aria-label=ELBO] .cursor')), all('svg[aria-label=ELBO] [clip-path] > use').map(box)]"
    )
    assert mark["x"] == pytest.approx(points[1]["x"] + points[1]["width"] / 2, abs=1)
    assert browser("all('.cursor').length") == 3


def test_a_folded_chain_has_the_intervals_of_the_summary_and_its_own_names(browser, visit):
    fit = visit("chain")
    browser.choose("x0")
    rows = shown(browser)
    assert len(rows) == 25 and rows["x7"][1] > 1.1 * fit["x7"].sd
    assert_as_summarised(rows, fit.summary().to_pandas())
    assert "x59 (1 element) read p(x59), p(y59)." in browser.slide(1)
    assert "x0 (1 element) read p(x0), p(y0), p(x1)." in browser.slide(2)
    assert "by_name" in browser("one('dl').innerText")


def test_one_table_has_a_mixed_models_estimates_by_name(browser, visit):
    fit = visit("mixed")
    rows = shown(browser, "#estimates")
    wanted = ["intercept", "weights[days]", "weights[dose]", "noise_sd", "who_sd[intercept]", "who_sd[slope]"]
    assert set(list(rows)[:7]) == {*wanted, "who_correlation[intercept, slope]"}
    assert_as_summarised(rows, fit.summary().to_pandas())
    checks = browser("one('#checks').innerText")
    assert fit.check()["weights"].reason in checks and fit.approximation["weights"].form in checks
    assert browser("all('.warning').length") == 0


def test_paging_and_search_reach_every_entry_and_a_topic_has_top_words(browser, visit):
    fit = visit("topics")
    browser.choose("topics")
    for mean, (_, words) in zip(fit["topics"].mean, browser("cells('.panel:not([hidden]) .words')"), strict=True):
        assert re.findall(r"w(\d+)", words)[:5] == list(map(str, np.argsort(-mean)[:5]))
    seen, button = shown(browser), "one('.panel:not([hidden]) [aria-label=\"Next page\"]')"
    while not browser(f"{button}.disabled"):
        browser.click(button)
        seen |= shown(browser)
    assert [row[0] for row in seen.values()] == pytest.approx(fit["topics"].mean.ravel(), rel=0.01)
    browser.type(".panel:not([hidden]) input", "W59")
    assert list(shown(browser)) == ["topics[0, w59]", "topics[1, w59]"]


def test_the_replay_maps_the_elements_that_moved(browser, visit):
    visit("grid")
    lit = """(() => {
        const canvas = one("canvas"), copy = new OffscreenCanvas(12, 10).getContext("2d");
        copy.drawImage(canvas, 0, 0, 12, 10);
        const pixels = copy.getImageData(0, 0, 12, 10).data;
        return [...Array(120).keys()].filter((i) => pixels[4 * i] > 200);
    })()"""
    for step, sites in enumerate([[0, 13], [119]], 1):
        browser.slide(step)
        assert browser(lit) == sites


def inside(inner, outer):
    starts, ends = ("left", "top"), ("right", "bottom")
    return all(inner[x] >= outer[x] - 1 for x in starts) and all(inner[x] <= outer[x] + 1 for x in ends)


def test_the_whole_graph_shows_and_zooms_and_pans(browser, visit):
    visit("mixed", 1920, 1080)
    screen, place = {"left": 0, "top": 0, "right": 1920, "bottom": 1080}, "box(one('#graph > svg'))"
    whole, frame = browser(place), browser("box(one('#graph'))")
    assert inside(whole, frame) and inside(frame, screen)
    for _ in range(2):
        browser.click("one('#zoom-in')")
    large = browser(place)
    assert large["width"] == pytest.approx(2.25 * whole["width"], rel=0.01)
    for kind, shift in [("mousePressed", 0), ("mouseMoved", 30), ("mouseMoved", 60), ("mouseReleased", 60)]:
        browser.mouse(kind, frame["x"] + 400 + shift, frame["y"] + 300 + shift)
    assert [browser(place)[x] - large[x] for x in "xy"] == pytest.approx([60, 60], abs=1)
    browser.click("one('#zoom-fit')")
    assert browser(place) == pytest.approx(whole, abs=1)


@pytest.mark.parametrize("width", [390, 900])
def test_on_a_narrow_screen_the_belief_is_in_view_and_numbers_are_whole(browser, visit, width):
    visit("mixed", width, 800)
    browser.choose("weights")
    screen = {"left": 0, "top": 0, "right": width, "bottom": 800}
    table, node, panel = browser("[one('.panel:not([hidden]) table'), node('weights'), one('#belief')].map(box)")
    assert inside(table, screen) and inside(node, screen | {"bottom": panel["top"]})
    lines = (
        "(cell) => { const range = new Range(); range.selectNodeContents(cell); return range.getClientRects().length }"
    )
    assert max(browser(f"all('.numbers td:not(:first-child)').map({lines})")) == 1
    assert browser("document.documentElement.scrollWidth <= innerWidth")


def test_back_finds_the_replay_as_it_was_and_a_new_panel_opens_at_its_top(browser, visit):
    visit("mixed", 1400, 500)
    browser.choose("who_effect")
    assert browser("one('#belief').scrollTop = 200, one('#belief').scrollTop") == 200
    browser.choose("who_precision")
    assert browser("one('#belief').scrollHeight > one('#belief').clientHeight")
    assert browser("one('#belief').scrollTop") == 0
    status, lit = browser.slide(2), browser.lit("updated")
    visit("grid")
    browser.back()
    assert browser("[one('#step').value, one('#status').innerText]") == ["2", status]
    assert browser.lit("updated") == lit != [] and browser.lit("selected") == ["who_precision"]


def test_the_keyboard_reaches_a_node_and_returns_to_it(browser, visit):
    visit("unfinished")
    focused = "document.activeElement.getAttribute('aria-label')"
    for _ in range(40):
        browser.press("Tab")
        if browser(focused) == "Update of the schedule":
            browser.press("ArrowRight")
        if browser(focused) == "mean":
            break
    assert browser("one('#status').innerText").startswith("Update 1 of")
    browser.press(" ")
    assert browser("document.activeElement.closest('.panel').querySelector('h3').innerText") == "mean"
    browser.press("Escape")
    assert browser(focused) == "mean" and browser.lit("selected") == []


@pytest.mark.parametrize("dark", [False, True])
def test_a_fit_that_did_not_converge_is_warned_of_in_either_scheme(browser, visit, dark):
    visit("unfinished", dark=dark)
    assert "did not converge" in browser("one('[role=alert]').innerText") and browser("box(one('.warning')).y") < 100
    paper, ink = browser("['backgroundColor', 'color'].map((x) => getComputedStyle(document.body)[x].match(/\\d+/)[0])")
    assert (int(paper) < 50, int(ink) > 200) == (dark, dark)
    assert ("invert" in browser("getComputedStyle(one('#graph > svg')).filter")) == dark


def test_hostile_names_stay_text_in_a_browser(browser, visit):
    visit("hostile")
    for name in map(visible, HOSTILE):
        browser.choose(name)
        assert browser("one('.panel:not([hidden]) h3').textContent") == name
    browser.slide(2)
    assert browser("all('script, b:not(.key b), u, i:not(.key i)').length") == 2  # the replay's data and the script
    assert browser("document.title").startswith("Posterior of noise, </script>")


def test_the_page_refers_to_nothing_outside_itself(written):
    page = written("chain")[1].read_text("utf-8")
    assert "://" not in page and "default-src 'none'" in page
    assert {target[:1] for target in re.findall(r'(?:href="|src="|url\()(?!data:)(.)', page)} == {"#"}
    assert "x0 … x59" in page


def test_empty_components_are_named_and_left_out(tmp_path):
    fit = vmp.infer(faithful())
    page, empty = fit.report(tmp_path / "report.html").read_text("utf-8"), fit["weights"].mean < 0.01
    assert empty.sum() == 4 and [f"mean[{k}, 0]" not in page for k in range(6)] == list(empty)
    assert f"component {', '.join(map(str, np.flatnonzero(empty)))}, empty" in page


def test_a_regression_is_titled_by_its_formula_and_plots_its_noise(tmp_path):
    x, noise = np.random.default_rng(0).normal(size=(2, 6000))
    fit = vmp.infer(models.regression("y ~ I(x < 0)", pd.DataFrame({"x": x, "y": x + noise})))
    page = fit.report(tmp_path / "report.html").read_text("utf-8")
    assert "<title>y ~ I(x &lt; 0)</title>" in page and 'aria-label="noise_sd"' in page


def test_a_series_with_no_run_plots_its_parts_and_lists_none_of_its_rows(tmp_path):
    y = pd.Series(np.random.default_rng(0).normal(size=30).cumsum(), [f"secret{i}" for i in range(30)])
    page = vmp.infer(models.structural_time_series(y, trend=False)).report(tmp_path / "a.html", title="<b>").read_text()
    assert "<h1>&lt;b&gt;</h1>" in page and 'aria-label="level"' in page and "<td>level_sd</td>" in page
    assert "no updates to replay" in page and "secret" not in page and "<td>level[" not in page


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
