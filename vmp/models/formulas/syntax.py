"""Reading a formula. formulaic does the algebra of terms; what a term computes stays a syntax tree, and is never run.

Columns, strings and group terms are first replaced by plain identifiers, so that any name will do.
"""

import ast
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...errors import ModelError
from ...graph.design.columns import Columns

Term = tuple[str, ...]  # the code of each of its factors

_TOKEN = re.compile(
    r"""Q\(\s*(?P<quote>['"])(?P<quoted>.*?)(?P=quote)\s*\)|`(?P<ticked>[^`]*)`|(?P<text>"[^"]*"|'[^']*')"""
    r"""|(?<![\w.])(?P<word>\.?[^\W\d][\w.]*+)(?P<after>\s*(?:\(|=(?!=)))?"""
)
_MARK = re.compile(r"\b_v\d+\b")
_PLAIN_SUM = re.compile(r"\s*(1|_[vg]\d+)\s*(\+\s*_[vg]\d+\s*)*")
_R_WORDS = {"TRUE": "True", "FALSE": "False", "Inf": "inf", "as.factor": "factor", "pmax": "maximum", "pmin": "minimum"}
_METHODS = {"mean": "mean", "median": "median", "min": "min", "max": "max", "std": "sd"}  # of a pandas series
_LOGIC = {"|": " or ", "||": " or ", "&": " and ", "&&": " and ", "!": " not "}


class GroupTerm(NamedTuple):
    """`(effects | grouping)`. A grouping such as `a/b` is several terms."""

    effects: "Terms"
    groupings: list[Term]
    correlated: bool


@dataclass
class Terms:
    """One side of a formula."""

    intercept: bool
    fixed: list[Term]
    groups: list[GroupTerm]


class Syntax:
    """The pieces of one model's formulas. `meanings` holds the recipe that each identifier stands for."""

    def __init__(self, columns: Columns) -> None:
        self.columns, self.meanings, self._marks = columns, dict[str, list[Any]](), dict[Any, str]()
        self._groups: dict[str, GroupTerm] = {}

    @property
    def used(self) -> list[str]:
        """The columns that have been named so far."""
        return [name for step, name in self.meanings.values() if step == "column"]

    def columns_of(self, node: ast.AST) -> set[str]:
        marks = (self.meanings[x] for x in _MARK.findall(ast.unparse(node)) if x in self.meanings)
        return {name for step, name in marks if step == "column"}

    def mark(self, step: str, value: Any) -> str:
        mark = self._marks.setdefault((step, value), f"_v{len(self._marks)}")
        self.meanings[mark] = [step, value]
        return mark

    def marked(self, text: str) -> str:
        def replaced(match: re.Match[str]) -> str:
            if match["text"]:
                return self.mark("value", match["text"][1:-1])
            if not (word := match["word"]):
                return self.mark("column", match["quoted"] if match["quote"] else match["ticked"])
            if word in self.columns and not match["after"]:
                return self.mark("column", word)
            column, _, method = word.rpartition(".")
            if column in self.columns and method in _METHODS and match["after"] == "(":
                return f"{_METHODS[method]}({self.mark('column', column)}"
            return _R_WORDS.get(word, word) + (match["after"] or "").strip()

        return _TOKEN.sub(replaced, " ".join(text.splitlines())).replace("^", "**")

    def label(self, code: str | ast.AST | Term) -> str:
        """In the user's own names."""
        if isinstance(code, tuple):
            return ":".join(map(self.label, code))

        def shown(match: re.Match[str]) -> str:
            step, value = self.meanings.get(match[0], ("column", match[0]))
            return value if step == "column" else repr(value)

        return _MARK.sub(shown, code if isinstance(code, str) else ast.unparse(code))

    def tree(self, code: str) -> ast.expr:
        if code.isidentifier() or re.fullmatch(r"[\w.]+", code) and not re.match(r"[\d.]", code):
            return ast.Name(code)  # also a keyword, which can only be a column that the table lacks
        try:
            return ast.parse(re.sub(r"\|+|&+|!(?!=)", lambda x: _LOGIC.get(x[0], x[0]), code).strip(), mode="eval").body
        except SyntaxError:
            raise ModelError(f"{self.label(code.strip())!r} cannot be read. {_QUOTE}") from None

    def sides(self, formula: Any) -> tuple[ast.expr, list[ast.expr], str]:
        """The response, the calls that follow its `|`, and the marked text of the predictor."""
        left, *right = self.marked(formula).split("~") if isinstance(formula, str) else ("",)
        if len(right) != 1 or not left.strip() or not right[0].strip():
            raise ModelError(f'a formula is text such as "y ~ x + (1 | group)", and {formula!r} is not.')
        response, *additions = _split(left, "|")
        calls = [self.tree(x) for addition in additions for x in _split(addition, "+")]
        return self.tree(response), calls, right[0]

    def right_side(self, option: str, formula: Any) -> Terms:
        text = self.marked(formula).strip().removeprefix("~") if isinstance(formula, str) else ""
        if "~" in text or not text.strip():
            raise ModelError(f'{option} is a formula with no response, such as "~ age", and {formula!r} is not.')
        return self.terms(text)

    def terms(self, text: str) -> Terms:
        """Of marked text. A dot stands for every column that is not the response, an option or a grouping."""
        text = self._without_groups(text)
        if re.search(dot := r"(?<![\w.])\.(?![\w.])", text):
            named = {self.meanings[x][1] for x in _MARK.findall(text)}
            others = [x for x in self.columns.given if x in named or x not in self.used]
            text = re.sub(dot, f"({' + '.join(self.mark('column', x) for x in others) or '1'})", text)
        found = self._expanded(text, intercept=True)
        if any(x in self._groups for term in found if len(term) > 1 for x in term):
            raise ModelError("a group term such as (1 | g) is added to the others, and cannot be in an interaction.")
        fixed = [term for term in found if term != ("1",) and term[0] not in self._groups]
        groups = [self._groups[term[0]] for term in found if term[0] in self._groups]
        return Terms(("1",) in found, fixed, groups)

    def _without_groups(self, text: str) -> str:
        """With an identifier for each group term, and with words for the logical operators inside calls."""
        pieces, calls = [""], list[bool]()
        for token in re.findall(r"\|+|&+|!=?|\w+\(|\w+|.", text):
            if token[-1] in "({":
                calls.append(token != "(" or any(calls))
                pieces.append(token)
            elif token in ")}" and calls:
                inner = pieces.pop() + token
                pieces[-1] += self._group(inner[1:-1]) if not calls.pop() and "|" in inner else inner
            else:
                pieces[-1] += _LOGIC.get(token, token) if any(calls) else token
        if calls:
            raise ModelError("a parenthesis of the formula is not closed.")
        if "|" in pieces[0]:
            raise ModelError("a group term stands in parentheses, as in y ~ x + (1 | group).")
        return pieces[0]

    def _group(self, text: str) -> str:
        effects, bar, grouping, *more = re.split(r"(\|+)", text)
        if more or bar not in ("|", "||") or "_g" in re.findall(r"\b_g(?=\d)", text) or not effects.strip():
            raise ModelError(
                f"a group term is (effects | group) or (effects || group), and ({self.label(text)}) is not."
            )
        term = GroupTerm(self.terms(effects), self._expanded(grouping, intercept=False), bar == "|")
        if not term.groupings or ("1",) in term.groupings or not (term.effects.intercept or term.effects.fixed):
            raise ModelError(f"({self.label(text)}) needs an effect before its bar, and a column after it.")
        self._groups[mark := f"_g{len(self._groups)}"] = term
        return mark

    def _expanded(self, text: str, intercept: bool) -> list[Term]:
        if _PLAIN_SUM.fullmatch(text):  # as most are, and it needs no algebra
            return [(x,) for x in dict.fromkeys(["1"] * intercept + text.replace("+", " ").split())]
        try:
            from formulaic.errors import FormulaicError
            from formulaic.parser import DefaultFormulaParser
        except ImportError as error:
            raise ImportError("this formula needs formulaic. Install it with: pip install formulaic") from error
        try:
            found = DefaultFormulaParser(include_intercept=intercept).get_terms(text).root
        except (FormulaicError, SyntaxError, ValueError, StopIteration, TypeError) as error:
            reason = self.label(str(getattr(error, "msg", error)).partition("\n")[0]).rstrip(".")
            raise ModelError(f"{self.label(text.strip())!r} cannot be read: {reason}. {_QUOTE}") from None
        return sorted((tuple(factor.expr for factor in term.factors) for term in found), key=len)


_QUOTE = "Put a column's name between backticks if it has spaces or signs, and arithmetic inside I(...)."


def _split(text: str, sign: str) -> list[str]:
    """At each sign that is in no parentheses."""
    parts, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        parts[-1:] = [parts[-1], ""] if character == sign and not depth else [parts[-1] + character]
    return [part.strip() for part in parts]


def function_of(node: ast.AST) -> str | None:
    """The name of the function that a node calls, without any `np.` before it."""
    return re.sub(r"^(np|numpy)\.", "", ast.unparse(node.func)) if isinstance(node, ast.Call) else None
