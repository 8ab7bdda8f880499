"""CuPy 14's limits, on NumPy's arithmetic. The tables follow CuPy's exports and signatures."""

import numpy as np
from scipy import sparse, special
from scipy.linalg import lapack

from vmp.kernels import device

ABSENT = {"block", "einsum_path", "geomspace", "histogram_bin_edges", "insert", "matvec", "nanpercentile"}
ABSENT |= {"nanquantile", "polyder", "polydiv", "polyint", "spacing", "unstack", "vecdot", "vecmat"}
LINALG = "cholesky cond cross det eig eigh eigvals eigvalsh inv lstsq matmul matrix_power matrix_rank norm pinv qr"
LINALG += " matrix_transpose slogdet solve svd tensordot tensorinv tensorsolve"
SPECIAL = "beta betainc betaincinv betaln digamma entr erf erfc erfcinv erfcx erfinv expit exprel gamma gammainc"
SPECIAL += " gammaincc gammainccinv gammaincinv gammaln log_expit log_ndtr logit ndtr ndtri ndtri_exp owens_t rel_entr"
SPECIAL += " xlog1py xlogy"
NO_FUNCTION_TAKES = {"where", "initial", "subok", "stable", "hermitian"}
DOES_NOT_TAKE = {"cholesky": {"upper"}, "count_nonzero": {"keepdims"}, "take": {"mode"}, "clip": {"min", "max"}}
DOES_NOT_TAKE |= {"einsum": {"out", "order", "casting"}, "argpartition": {"kind"}, "isin": {"kind"}}
TAKE_NO_LISTS = {"searchsorted", "digitize", "interp", "where", "isin", "clip", "dot", "solve", "bincount"}
UFUNCS_WITH = {  # each method
    "reduce": {"add", "multiply", "maximum", "minimum"},
    "accumulate": {"add", "multiply"},
    "reduceat": {"add"},
    "at": {"add", "subtract", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor"},
}


def _check(name, arguments, options, lists=True):
    if lacking := options.keys() & (NO_FUNCTION_TAKES | DOES_NOT_TAKE.get(name, set())):
        raise TypeError(f"{name}() got an unexpected keyword argument {lacking.pop()!r}")
    for value in (*arguments, *options.values()):
        if isinstance(value, list | tuple):
            if not lists:
                raise TypeError(f"{name}: unsupported type {type(value)}")
            _check(name, value, {})
        elif isinstance(value, np.ndarray) and not isinstance(value, Card):
            raise TypeError(f"{name}: unsupported type {type(value)}")


def _as(kind, value):
    if type(value) in (list, tuple):
        return type(value)(_as(kind, item) for item in value)
    if isinstance(value, tuple):  # a named result
        return _as(kind, tuple(value))
    converted = isinstance(value, np.ndarray) or (kind is Card and isinstance(value, np.generic))
    return np.asarray(value).view(kind) if converted else value


def _strict(name, function, lists=True):
    def call(*arguments, **options):
        _check(name, arguments, {}, lists)
        _check(name, (), options)
        plain = {key: _as(np.ndarray, value) for key, value in options.items()}
        return _as(Card, function(*_as(np.ndarray, arguments), **plain))

    return call


class Card(np.ndarray):
    """An array that is on the card. A reduction gives one too, never a scalar."""

    def __getitem__(self, key):
        return _as(Card, super().__getitem__(key))


for method in ("sum", "prod", "mean", "std", "var", "max", "min", "any", "all", "take", "dot", "argmax", "cumsum"):
    setattr(Card, method, _strict(method, getattr(np.ndarray, method)))


class _Ufunc:
    def __init__(self, name, ufunc):
        self.name, self.ufunc = name, ufunc

    def __call__(self, *arguments, **options):
        return _strict(self.name, self.ufunc, lists=False)(*arguments, **options)

    def __getattr__(self, method):
        if method != "outer" and self.name not in UFUNCS_WITH[method]:
            raise NotImplementedError(f"{self.name}.{method} is not supported yet")
        return _strict(self.name, getattr(self.ufunc, method))


class _Module:
    def __init__(self, module, has, **own):
        self._module, self._has = module, has
        vars(self).update(own)

    def __getattr__(self, name):
        if not self._has(name):
            raise AttributeError(f"CuPy has no {name!r}")
        found = getattr(self._module, name)
        return _Ufunc(name, found) if isinstance(found, np.ufunc) else _strict(name, found, name not in TAKE_NO_LISTS)


def _cholesky(matrices):
    """A matrix that is not positive definite is left where the factorisation stopped."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return np.vectorize(lambda x: lapack.dpotrf(x, lower=True)[0], signature="(n,n)->(n,n)")(matrices)


def _inv(matrices):
    """Nor does a singular one raise."""
    singular = np.asarray(np.linalg.slogdet(matrices)[0] == 0)[..., None, None]
    return np.where(singular, np.nan, np.linalg.inv(np.where(singular, np.eye(matrices.shape[-1]), matrices)))


class _Sparse:
    def __init__(self, matrix):
        self._times = _strict("matmul", matrix.__matmul__)

    def __matmul__(self, dense):
        return self._times(dense)

    @classmethod
    def csr_matrix(cls, matrix):
        return cls(sparse.csr_array(matrix))


_linalg = _Module(
    np.linalg, LINALG.split().__contains__, cholesky=_strict("cholesky", _cholesky), inv=_strict("inv", _inv)
)
_arrays = _Module(
    np, lambda name: name not in ABSENT, ndarray=Card, array=lambda x: np.array(x).view(Card), linalg=_linalg
)
LIBRARY = device.Library(_arrays, _Sparse, _Module(special, SPECIAL.split().__contains__), np.array, MemoryError)
