"""A case is a function of `way`. Way 0 is a mistake, and each later way follows one remedy that its error gives."""

import re

import numpy as np
import pytest

import vmp

Y = np.array([0.3, 1.2, -0.4, 2.0, 0.9, 1.4])
X = np.array([-1.0, 0.5, -1.5, 2.0, 0.0, 1.0])
BITS = np.array([0, 1, 1, 1, 0, 0])


def follows(*remedies):
    """Each of `remedies` quotes the error. What a way returns must fit, or be finite."""

    def test_of(case):
        def test(tmp_path, monkeypatch):
            monkeypatch.chdir(tmp_path)
            with pytest.raises((vmp.ModelError, vmp.DataError, vmp.NumericalError, AttributeError)) as caught:
                _finish(case(0))
            for way, words in enumerate(remedies, 1):
                assert re.search(re.escape(words), str(caught.value), re.IGNORECASE), str(caught.value)
                _finish(case(way))

        return test

    return test_of


def _finish(result):
    if isinstance(result, vmp.FactorGraph):
        result = vmp.infer(result)
    if isinstance(result, vmp.Fit):
        assert np.isfinite(result.log_evidence) and result.stop_reason != "oscillating"
        assert not any(np.isnan(result[name].mean).any() for name in result)
    else:
        assert np.isfinite(result.mean if isinstance(result, vmp.Marginal) else result).all()


def graph(**options):
    """A graph, a plate of six rows, and two Gaussians."""
    g = vmp.FactorGraph()
    return g, g.plate("row", 6, **options), g.add("a", vmp.Normal(1, sd=2)), g.add("b", vmp.Normal(1, sd=2))


def seen(g, mean, plates=None, values=Y, **spread):
    """The graph, with `y` observed around `mean`."""
    g.add("y", vmp.Normal(mean, **spread or {"sd": 1}), g["row"] if plates is None else plates, observed=values)
    return g


def walk(g, name="level", **options):
    return g.chain(name, vmp.Normal(0, sd=3), lambda previous: vmp.Normal(previous, sd=1), g["row"], **options)


def copies(way):
    """Options for the rows' plate: with counts in the mistake, and repeated elements after it."""
    return {} if way else {"counts": [1, 2, 1, 1, 1, 1]}
