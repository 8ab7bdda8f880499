import gzip
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import vmp

from .oracle import NO_YES, SPRINKLER, marginals

BIF = """network lawn {
}
variable wet {
  type discrete [ 2 ] { no, yes };
}
variable cloudy {
  type discrete [ 2 ] { no, yes };
}
variable sprinkler {
  type discrete [ 2 ] { no, yes };
}
variable rain {
  type discrete [ 2 ] { no, yes };
}
probability ( wet | sprinkler, rain ) {
  (no, no) 1.0, 0.0;
  (yes, no) 0.1, 0.9;
  (no, yes) 0.1, 0.9;
  (yes, yes) 0.01, 0.99;
}
probability ( cloudy ) {
  table 0.5, 0.5;
}
probability ( sprinkler | cloudy ) {
  (no) 0.5, 0.5;
  (yes) 0.9, 0.1;
}
probability ( rain | cloudy ) {
  (no) 0.8, 0.2;
  (yes) 0.2, 0.8;
}
"""
UAI = """BAYES
4
2 2 2 2
4
3 2 3 0
1 1
2 1 2
2 1 3

8
 1 0 .1 .9
 .1 .9 .01 .99
2
 .5 .5
4
 .5 .5 .9 .1
4
 .8 .2 .2 .8
"""
TRUTH = marginals(SPRINKLER, {"wet": "yes"})


def read(tmp_path, text, kind="bif", **options):
    (tmp_path / f"net.{kind}").write_bytes(text if isinstance(text, bytes) else text.encode())
    return (vmp.read_bif if "bif" in kind else vmp.read_uai)(tmp_path / f"net.{kind}", **options)


WRITINGS = {
    "plain": BIF,
    "Windows": "\ufeff" + BIF.replace("\n", "\r\n"),
    "one line": re.sub(r"\s*([^\w\s.])\s*", r"\1", BIF),
    "comments": "// a; {\n" + BIF.replace(";", "; /* }\n */").replace("0.5, ", "0.5, // half\n"),
    "properties": BIF.replace("{\n", '{\n property "a; {b}"; property url = http://x (1, 2);\n'),
    "JavaBayes": re.sub(r"\b(wet|cloudy|sprinkler|rain|no|yes)\b", r'"\1"', BIF).replace(",", " ").replace("|", ""),
    "whole table": BIF.replace("(no) 0.5, 0.5;\n  (yes) 0.9, 0.1;", "table 0.5, 0.9, 0.5, 0.1;"),
    "default": BIF.replace("(yes, no) 0.1, 0.9;\n  (no, yes)", "default"),
    "rough sums": BIF.replace("0.5, 0.5", "4.95E-1, +.495"),
    "capitals": BIF.replace("table", "TABLE").replace("variable", "Variable"),
}


@pytest.mark.parametrize("writing", [*WRITINGS, "gzip"])
def test_a_bif_file_is_read_however_it_is_written(tmp_path, writing):
    g = (
        read(tmp_path, WRITINGS[writing])
        if writing in WRITINGS
        else read(tmp_path, gzip.compress(BIF.encode()), "bif.gz")
    )
    g.observe("wet", "yes")
    fit = vmp.infer(g)
    assert list(fit) == ["cloudy", "sprinkler", "rain"] and fit["rain"].states == NO_YES
    for name in fit:
        assert_allclose(fit[name].probs, TRUTH[name])


@pytest.mark.parametrize(
    "states",
    [("<7.5", ">=7.5"), ("Asy/Patch", "12+"), ("very low", "雨"), ("(0,1]", "a(b)"), ("1", "0"), ("None", "table")],
)
def test_states_may_have_odd_names(tmp_path, states):
    g = read(tmp_path, re.sub(r"\b(no|yes)\b", lambda match: states[match[0] == "yes"], BIF))
    g.observe("wet", states[1])
    assert_allclose(vmp.infer(g)["rain"].to_pandas("probs")[list(states)].iloc[0], TRUTH["rain"])


def test_cases_keep_their_index(tmp_path):
    cases = pd.DataFrame({"rain": [None, "no"], "wet": pd.Categorical(["yes", None])}, ["Mon", "Tue"])
    fit = vmp.infer(read(tmp_path, BIF, cases=cases))
    assert_allclose(fit["cloudy"].to_pandas("probs").loc[["Mon", "Tue"]], [TRUTH["cloudy"], [0.8, 0.2]])
    assert fit["wet"].plates[0].name == "case"
    with pytest.raises(vmp.DataError, match="'Rain'"):
        read(tmp_path, BIF, cases=cases.rename(columns={"rain": "Rain"}))
    with pytest.raises(vmp.DataError, match="'rain'.*'maybe' at position 1"):
        read(tmp_path, BIF, cases={"rain": ["no", "maybe"]})


def test_a_uai_file_is_a_bayesian_or_a_markov_network(tmp_path):
    for text, scale in ((UAI, 1), (UAI.replace("BAYES", "MARKOV # note").replace(" .5 .5\n", " 3 3\n"), 6)):
        fit = vmp.infer(read(tmp_path, text, "uai", cases={0: [1]}))
        assert_allclose(fit["3"].probs[0], TRUTH["rain"])
        assert_allclose(np.exp(fit.log_evidence), 0.6471 * scale)
    fit = vmp.infer(read(tmp_path, "MARKOV 2 3 1 2 0 1 1 1 5 1 2", "uai"))  # a constant, and a variable in no function
    assert_allclose([*fit["0"].probs, np.exp(fit.log_evidence)], [1 / 3, 1 / 3, 1 / 3, 30])


def test_a_uai_file_of_pyagrum_has_its_first_variable_fastest(tmp_path):
    markov = read(tmp_path, "MARKOV\n2 # nbr Nodes\n2 3 \n1 # nbr Factors \n2 1 0 \n\n6 # {0, 1}\n1 2 1 2 1 3", "uai")
    assert_allclose(vmp.infer(markov)["0"].probs, [0.3, 0.7])
    text = "BAYES\n3\n2 2 2 \n3\n1 0   # a\n1 1   # b\n3 0 1 2   # c\n\n\n2 0 1 2 1 0 8 1 0 .7 .3 .4 .6 0 1"
    for given, probs in ((text, [0.7, 0.3]), (re.sub("#.*", "", text), [0.4, 0.6])):
        assert_allclose(vmp.infer(read(tmp_path, given, "uai"))["2"].probs, probs)


@pytest.mark.parametrize(
    "kind, old, new, words",
    [
        ("bif", "(yes) 0.9, 0.1", "(yes) 0.9, 0.3", r"line 26: .*'sprinkler' given \['yes'\] sum to 1.2"),
        ("bif", "(yes) 0.9, 0.1", "(yes) 1.1, -0.1", "line 26: '-0.1' is not a prob"),
        ("bif", "(yes) 0.9, 0.1", "(yes) nan, 0.1", "line 26: 'nan'"),
        ("bif", "(yes) 0.9, 0.1", "(yes) 0,9, 0,1", "line 26: .*needs 2"),
        ("bif", "(yes) 0.9", "(maybe) 0.9", "line 26: 'maybe'"),
        ("bif", "(yes) 0.9", "(no) 0.9", "line 26: .*given before"),
        ("bif", "(yes) 0.9, 0.1;", "", "line 24: .*not given"),
        ("bif", "rain | cloudy", "rain | sunny", "line 28: 'sunny'"),
        ("bif", "rain | cloudy", "rain | wet", "line (15|28): .*cycle"),
        ("bif", "[ 2 ]", "[ 99999999999 ]", "line 4: .*number of states"),
        ("bif", "[ 2 ]", "[ 3 ]", "line 4: 'wet' has 3 states"),
        pytest.param("bif", "( rain", "(" * 10**5, "line 28: .*too long", id="brackets"),
        ("uai", ".01", ".5", "line 12: .*MARKOV"),
        ("uai", "2 1 3", "2 1 2", "line 1: .*MARKOV"),
        ("bif", "variable rain", "variable wet", "line 12: .*twice"),
        ("bif", "0.2, 0.8;\n}", "0.2, 0.8;", "line 30: .*end of the file"),
        ("bif", "table", "/* table", "line 22: .*never closed"),
        ("bif", BIF, "", "line 1: .*no variable"),
        ("uai", "BAYES", "BAYESIAN", "line 1"),
        ("uai", "2 1 3", "2 1 4", "line 8: .*variable"),
        ("uai", "2 1 3", "2 0 3", "line [58]: .*cycle"),
        ("uai", ".01", "x", "line 12: 'x'"),
        ("uai", "8\n", "7\n", "line 10: .*8 entries"),
        ("uai", " .2 .8\n", "\n", "line 17: .*ends after 2"),
        ("uai", "2 2 2 2", "2 2 2 99999999999", "line 3"),
    ],
)
def test_a_fault_is_given_with_its_line(tmp_path, kind, old, new, words):
    with pytest.raises(vmp.DataError, match=words):
        read(tmp_path, {"bif": BIF, "uai": UAI}[kind].replace(old, new, 1), kind)


def test_a_short_file_cannot_ask_for_an_enormous_table(tmp_path):
    names = [f"v{i}" for i in range(29)]
    text = "".join(f"variable {x} {{ type discrete [2] {{a, b}}; }}\n" for x in names)
    with pytest.raises(vmp.DataError, match="line 30: .*too large"):
        read(tmp_path, text + f"probability (v0 | {', '.join(names[1:])}) {{ default 0.5, 0.5; }}")
    with pytest.raises(vmp.DataError, match="net.bif.gz"):
        read(tmp_path, gzip.compress(BIF.encode())[:-20], "bif.gz")


def mutated(text, rng):
    parts = re.split(r"(\W)", text)
    extras = [*parts, '"', "/*", "//", "\0", "-1", "0", "1e999", "1e308", "9" * 30, "²", "default", "property"]
    for _ in range(rng.integers(1, 4)):
        at = rng.integers(len(parts))
        parts[at : at + rng.integers(4)] = [extras[i] for i in rng.integers(len(extras), size=rng.integers(3))]
    return "".join(parts)


@pytest.mark.parametrize("kind, text", [("bif", WRITINGS["properties"]), ("uai", UAI)], ids=["bif", "uai"])
def test_a_damaged_file_is_read_or_refused_with_a_line(tmp_path, kind, text):
    rng = np.random.default_rng(0)
    for _ in range(300):
        try:
            assert read(tmp_path, mutated(text, rng), kind).variables
        except vmp.DataError as error:
            assert ", line " in str(error)
