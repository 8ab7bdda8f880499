"""Expressions over nodes: the arguments of factors, and the log-densities that factors state.

An expression has plates, which align by name, and a value shape, which never broadcasts
except from a scalar.
"""

import numbers
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NoReturn

import numpy as np

from ..errors import DataError, ModelError
from ..families.base import Shape
from .data.arrays import all_finite, as_numbers, frozen
from .named_functions import COMPARISONS, LOGIC, function_named
from .plates import Plate

_NUMPY: dict[Any, Callable[..., "Expression"]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.matmul: operator.matmul,
    np.power: operator.pow,
    np.dot: operator.matmul,
    np.exp: lambda power: Apply((power,), "exp", np.exp),
    np.negative: operator.neg,
    np.reciprocal: lambda value: value**-1,
    np.sqrt: lambda value: value**0.5,
    np.square: lambda value: value**2,
    np.linalg.inv: lambda matrix: Apply((_square(matrix),), "inv", np.linalg.inv, 2, 2),
    np.diagonal: lambda matrix: _diagonal(matrix),
    np.outer: lambda left, right: Product((_vector(left), _vector(right)), ((0,), (1,)), (0, 1)),
    np.diag: lambda matrix: _diagonal(matrix),
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
}


def _vector(vector: "Expression") -> "Expression":
    if len(vector.shape) != 1:
        raise ModelError(f"{vector} must be a vector here, and its value has shape {vector.shape}.")
    return vector


def _square(matrix: "Expression") -> "Expression":
    if len(matrix.shape) != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ModelError(f"{matrix} must be a square matrix here, and its value has shape {matrix.shape}.")
    return matrix


def _diagonal(matrix: "Expression") -> "Expression":
    return Product((_square(matrix),), ((0, 0),), (0,))


class Expression:
    """A node, a constant, or an operation on `children`. It takes + - * / ** @ and indices."""

    children: tuple["Expression", ...] = ()
    shape: Shape
    plates: tuple[Plate, ...]
    exponent: "Expression | None" = None  # e, if this is `vmp.exp(e)`
    finite = True  # whether its value is sure to be finite if its children's are; an overflow is for the run to report

    __hash__ = object.__hash__
    __pandas_priority__ = 10_000
    __iter__ = None

    @property
    def full_shape(self) -> Shape:
        """(*plates, *shape): that of its values at all the plates' elements."""
        return tuple([plate.size for plate in self.plates]) + self.shape

    def with_children(self, *children: "Expression") -> "Expression":
        """The same operation on other operands."""
        return self

    def rewritten(self, replacement: Callable[["Expression"], "Expression | None"]) -> "Expression":
        """With its outermost parts that have a replacement replaced."""
        if (found := replacement(self)) is not None:
            return found
        children = [child.rewritten(replacement) for child in self.children]
        return self if all(new is old for new, old in zip(children, self.children)) else self.with_children(*children)

    def __add__(self, other: Any) -> "Expression":
        left, right = (side.children if type(side) is Add else (side,) for side in (self, as_expression(other)))
        return Add(left + right)

    __radd__ = __add__

    def __pos__(self) -> "Expression":
        return self

    def __neg__(self) -> "Expression":
        return self * _MINUS_ONE

    def __sub__(self, other: Any) -> "Expression":
        return self + -as_expression(other)

    def __rsub__(self, other: Any) -> "Expression":
        return -self + other

    def __mul__(self, other: Any) -> "Expression":
        other = as_expression(other)
        out = tuple(range(len(common_shape((self, other)))))
        return Product((self, other), (out if self.shape else (), out if other.shape else ()), out)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "Expression":
        return self * as_expression(other) ** -1

    def __rtruediv__(self, other: Any) -> "Expression":
        return as_expression(other) / self

    def __pow__(self, power: Any) -> "Expression":
        if isinstance(power, int | float) and any(part.exponent is not None for part in self.walk()):
            # Powers go inside an exponential, where they keep a closed form.
            if self.exponent is not None:
                return self.with_children(self.exponent * power)
            if isinstance(self, Product) and self.elementwise:
                return self.with_children(*(child**power for child in self.children))
            if isinstance(self, Choice):
                return self.with_children(self.children[0] ** power, *self.children[1:])
        if isinstance(power, int | float) and power == -1:
            return Apply((self,), "reciprocal", np.reciprocal)
        if isinstance(power, int | float) and power == 2:
            return self * self
        return Apply((self, as_expression(power)), "power", np.power)

    def __rpow__(self, base: Any) -> "Expression":
        return Apply((as_expression(base), self), "power", np.power)

    def __matmul__(self, other: Any) -> "Expression":
        other = as_expression(other)
        if not (1 <= len(self.shape) <= 2 and 1 <= len(other.shape) <= 2 and self.shape[-1] == other.shape[0]):
            raise ModelError(
                f"`@` cannot multiply values of shapes {self.shape} and {other.shape}. It works on the "
                "value's own shape; to sum over a plate, use vmp.sum(a * b, over=plate)."
            )
        left, right = (0, 1)[-len(self.shape) :], (1, 2)[: len(other.shape)]
        return Product((self, other), (left, right), left[:-1] + right[1:])

    def __rmatmul__(self, other: Any) -> "Expression":
        return as_expression(other) @ self

    # A comparison is 1 where it holds, and 0 elsewhere.

    def __gt__(self, other: Any) -> "Expression":
        return Apply((self, as_expression(other)), "greater", COMPARISONS["greater"])

    def __ge__(self, other: Any) -> "Expression":
        return Apply((self, as_expression(other)), "at_least", COMPARISONS["at_least"])

    def __lt__(self, other: Any) -> "Expression":
        return as_expression(other).__gt__(self)

    def __le__(self, other: Any) -> "Expression":
        return as_expression(other).__ge__(self)

    def _connected(self, name: str, other: Any) -> "Expression":
        sides = (x.children if type(x) is Apply and x.name == name else (x,) for x in (self, as_expression(other)))
        return Apply(sum(sides, ()), name, LOGIC[name])

    def __and__(self, other: Any) -> "Expression":
        return self._connected("and", other)

    def __or__(self, other: Any) -> "Expression":
        return self._connected("or", other)

    def __xor__(self, other: Any) -> "Expression":
        return self._connected("xor", other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> "Expression":
        return Apply((self,), "not", LOGIC["not"])

    def __getitem__(self, key: Any) -> "Expression":
        keys = key if isinstance(key, tuple) else (key,)
        cut = next((i for i, one in enumerate(keys) if one is Ellipsis), len(keys))
        if cut > len(self.plates):
            raise ModelError(
                f"{cut} indices were given to {self}, which has the plates {[p.name for p in self.plates]}. "
                "To pick a coordinate of the value, write v[..., k]."
            )
        result = self
        chosen = {p: one for p, one in zip(self.plates, keys[:cut]) if not (type(one) is slice and one == slice(None))}
        if chosen:
            result = Indexed((self, *map(_index, chosen.values(), chosen)), tuple(chosen))
        if len(keys) - cut - 1 > len(self.shape):
            raise ModelError(f"too many coordinates were picked from {self}, whose value has shape {self.shape}.")
        for one in reversed(keys[cut + 1 :]):
            size = result.shape[-1]
            one = one + size if isinstance(one, int | np.integer) and -size <= one < 0 else one
            result = Pick((result, _index(one, Plate(size, name="coordinates"))))
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "Expression":
        return self.__array_function__(ufunc if method == "__call__" else None, (), inputs, options)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> "Expression":
        """Where `array @ expression` arrives. Left alone, NumPy would take a vector for one opaque number."""
        if function not in _NUMPY and not options and function and function_named(function.__name__) is function:
            return Apply(tuple(map(as_expression, inputs)), function.__name__, function)
        if function not in _NUMPY or options:
            self._refuse()
        return _NUMPY[function](*map(as_expression, inputs))

    def __abs__(self) -> "Expression":
        return self.__array_function__(np.absolute, (), (self,), {})

    def _refuse(self, *_: Any) -> NoReturn:
        raise ModelError(
            f"{self} is an expression, which takes only + - * / ** @ < > & | ^ ~, indices, vmp.sum and elementwise "
            "functions such as np.log. Reshape known values before they go into g.data. For a < x < b, write "
            "vmp.between(x, a, b). To choose by a discrete variable z, index by it: v[z]."
        )

    __bool__ = __mod__ = _refuse

    @property
    def is_discrete(self) -> bool:
        """Whether it reads the value of a Bernoulli or Categorical variable."""
        return any(child.is_discrete for child in self.read)

    def __eq__(self, other: object) -> Any:
        """Of discrete values, the condition that they are equal. Its truth, as that of any other `==`, is identity."""
        if isinstance(other, Expression):
            return self is other or ((self.is_discrete or other.is_discrete) and _Equal(self, other))
        if not isinstance(other, (numbers.Number, str, np.bool_)):
            return False
        if not self.is_discrete:  # a plain False would be a silent zero in a model
            self._refuse()
        if isinstance(other, str) and (states := getattr(referent(self), "categories", None)) is not None:
            other = states.states(other)
        return Apply((self, as_expression(other)), "equal", LOGIC["equal"])

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return not equal if isinstance(equal, bool) else _Unequal(equal) if isinstance(equal, _Equal) else ~equal

    def walk(self) -> list["Expression"]:
        """This expression and every one inside it, each before its children."""
        found = [self]
        for child in self.children:
            found += child.walk()
        return found

    @property
    def read(self) -> tuple["Expression", ...]:
        """The children whose values it reads, as opposed to those that it indexes by."""
        return self.children[:1] if isinstance(self, Choice) else self.children

    def operands(self, whole_exponentials: bool = False) -> list["Expression"]:
        """The leaves whose values it reads."""
        if not self.children or (whole_exponentials and self.exponent is not None):
            return [self]
        return [leaf for child in self.read for leaf in child.operands(whole_exponentials)]


def _index(key: Any, plate: Plate) -> Expression:
    if isinstance(key, Expression):
        if key.shape:
            raise DataError(f"the index {key} has the value shape {key.shape}. It needs one label per element.")
        return key
    if isinstance(key, slice | list | tuple) or key is Ellipsis or np.ndim(key):
        raise ModelError("an index is a discrete variable, one label, or an array given through g.data.")
    return Position(frozen(plate.locate(key)))


def as_expression(value: Any) -> Expression:
    if isinstance(value, Expression):
        return value
    if isinstance(value, (list, tuple)) and any(isinstance(item, Expression) for item in value):
        raise ModelError("a list of nodes is not an expression. Put them on a plate, as one variable.")
    return Constant(frozen(as_numbers(value)))


def common_shape(expressions: Iterable[Expression]) -> Shape:
    shape: Shape = ()
    for expression in expressions:
        if shape and expression.shape not in ((), shape):
            raise ModelError(
                f"values of shapes {shape} and {expression.shape} do not match, and only a scalar broadcasts. "
                "What varies along a plate goes through g.data(name, values, plates=...)."
            )
        shape = shape or expression.shape
    return shape


def common_plates(expressions: Iterable[Expression]) -> tuple[Plate, ...]:
    return tuple({plate: None for expression in expressions for plate in expression.plates})


def referent(expression: Expression) -> Expression:
    """What is left of `v[a][..., b]` without its indices."""
    while isinstance(expression, Choice):
        expression = expression.children[0]
    return expression


@dataclass(eq=False, repr=False)
class Constant(Expression):
    """One value for every plate element."""

    values: np.ndarray

    def __post_init__(self) -> None:
        self.shape, self.plates, self.finite = self.values.shape, (), all_finite(self.values)

    def __repr__(self) -> str:
        return f"array{self.shape}" if self.shape else f"{self.values:g}"


_MINUS_ONE = as_expression(-1.0)


class Position(Constant):
    """A fixed index."""

    def codes(self, target: Plate | int) -> np.ndarray:
        return _fixed(int(self.values))


_fixed = cache(np.array)  # because look-ups are equal when they share their codes


@dataclass(eq=False, repr=False)
class Previous(Expression):
    """The index of the step before, along a chain."""

    along: Plate

    def __post_init__(self) -> None:
        self.shape, self.plates = (), (self.along,)

    def codes(self, target: Plate | int) -> np.ndarray:
        return self.along.previous

    def __repr__(self) -> str:
        return "previous"


@dataclass(eq=False, repr=False)
class Operation(Expression):
    """Its other fields say what is done with the `children`. By default, that is elementwise."""

    children: tuple[Expression, ...] = field()

    def __post_init__(self) -> None:
        self.shape, self.plates = common_shape(self.children), common_plates(self.children)

    def with_children(self, *children: Expression) -> Expression:
        return replace(self, children=children)


class Add(Operation):
    def __repr__(self) -> str:
        return "(" + " + ".join(map(repr, self.children)) + ")"


@dataclass(eq=False, repr=False)
class Product(Operation):
    """An einsum over the values' own axes, with integers for subscripts."""

    subscripts: tuple[tuple[int, ...], ...]
    out: tuple[int, ...]

    def __post_init__(self) -> None:
        self.shape = tuple(map(self.sizes.__getitem__, self.out)) if self.out else ()
        self.plates = common_plates(self.children)

    @property
    def sizes(self) -> dict[int, int]:
        """Each subscript's length."""
        return {s: n for child, own in zip(self.children, self.subscripts) for s, n in zip(own, child.shape)}

    @property
    def elementwise(self) -> bool:
        return all(own in ((), self.out) for own in self.subscripts)

    def __repr__(self) -> str:
        return (" * " if self.elementwise else " @ ").join(map(repr, self.children))


class Choice(Operation):
    """`children` are an expression, and then one index for each of `used`: a plate, or the length of an axis."""

    used: tuple[Any, ...]

    @property
    def indices(self) -> list[tuple[Expression, Plate | int]]:
        """Each index, with what it chooses along."""
        return list(zip(self.children[1:], self.used))


@dataclass(eq=False, repr=False)
class Indexed(Choice):
    """A choice along plates."""

    used: tuple[Plate, ...]

    def __post_init__(self) -> None:
        inner, *indices = self.children
        rest = tuple(plate for plate in inner.plates if plate not in self.used)
        self.shape, self.plates = inner.shape, tuple(dict.fromkeys(common_plates(indices) + rest))

    def __repr__(self) -> str:
        return f"{self.children[0]}{list(self.children[1:])}"


class Pick(Choice):
    """A choice along the last axis of the value."""

    def __post_init__(self) -> None:
        shape = self.children[0].shape
        self.shape, self.used, self.plates = shape[:-1], shape[-1:], common_plates(self.children)

    def __repr__(self) -> str:
        return f"{self.children[0]}[..., {self.children[1]}]"


class Row(Choice):
    """A choice along every axis of the value but the last."""

    def __post_init__(self) -> None:
        shape = self.children[0].shape
        self.shape, self.used, self.plates = shape[-1:], shape[:-1], common_plates(self.children)

    def __repr__(self) -> str:
        return f"{self.children[0]}[..., {', '.join(map(repr, self.children[1:]))}, :]"


@dataclass(eq=False, repr=False)
class PlateSum(Operation):
    over: Plate

    def __post_init__(self) -> None:
        (inner,) = self.children
        self.shape, self.plates = inner.shape, tuple(plate for plate in inner.plates if plate is not self.over)

    def __repr__(self) -> str:
        return f"sum({self.children[0]}, over={self.over.name})"


@dataclass(eq=False, repr=False)
class Apply(Operation):
    """A function of known values, or the sufficient statistic `name` of a latent first argument.

    The function is elementwise, or takes the last `core` axes of its argument and gives `kept` of them back.
    """

    name: str
    function: Callable[..., np.ndarray]
    core: int = 0
    kept: int = 0
    finite = False

    def __post_init__(self) -> None:
        shape = common_shape(self.children)
        self.shape, self.plates = shape[: len(shape) - self.core + self.kept], common_plates(self.children)
        self.exponent = self.children[0] if self.name == "exp" else None

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.children))})"


class _Equal(Apply):
    """`a == b` for two expressions. A search of a list asks only for its truth, so the rest waits."""

    name, function = "equal", staticmethod(LOGIC["equal"])  # type: ignore[assignment]
    shape = cached_property(lambda self: common_shape(self.children))  # type: ignore[assignment]
    plates = cached_property(lambda self: common_plates(self.children))  # type: ignore[assignment]

    def __init__(self, *children: Expression) -> None:
        self.children = children

    def __bool__(self) -> Any:
        return self.name == "not"

    def with_children(self, *children: Expression) -> Expression:
        return Apply(children, self.name, self.function)


class _Unequal(_Equal):
    name, function = "not", staticmethod(LOGIC["not"])  # type: ignore[assignment]


@dataclass(eq=False, repr=False)
class Opaque(Operation):
    """A user's function of its children, with one value for each element of the plates `on`.

    `ranks` counts each child's plates as the user wrote it, before any loop was folded onto another.
    """

    log_density: Callable[..., Any]
    grad: Callable[..., Any] | None
    method: str
    ranks: tuple[int, ...]
    on: tuple[Plate, ...] = ()

    def __post_init__(self) -> None:
        self.shape, self.plates = (), tuple(dict.fromkeys(self.on + common_plates(self.children)))

    def __repr__(self) -> str:
        return f"black_box({', '.join(map(repr, self.children))})"
