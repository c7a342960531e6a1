"""Arithmetic that is written down and not carried out.

Without this check, a policy is paid for copying `48 + 24` from the problem into the box.
"""

from itertools import combinations

from strop.rewards.grader.evaluation import approximate, exact, sample_point, simple_ratio
from strop.rewards.grader.expression import TRIGONOMETRIC, Expr, number, symbol

_COMPARED_TERMS = 16  # each pair is compared, so the cost is its square


def undone(expr: Expr) -> set[str]:
    """The kinds of operation that are left to do. A reply may leave only those that the gold leaves."""
    if _is_numeral(expr):
        return set()
    kinds = {kind for argument in expr.args for kind in undone(argument)}
    if _is_undone(expr):
        kinds.add("trigonometry" if expr.op in TRIGONOMETRIC else expr.op)
    return kinds


def _is_numeral(expr: Expr) -> bool:
    """Whether this is a way to write a number: `-3`, `10^6` or `4.5 * 10^{-3}`."""
    match expr:
        case Expr("pow", (base, Expr("number", value=exponent))):
            return base == number(10) and exponent.denominator == 1
        case Expr("mul", (Expr("number"), Expr("pow") as scale)):
            return _is_numeral(scale)
    return expr.op == "number"


def _is_undone(expr: Expr) -> bool:
    match expr:
        case Expr("symbol"):
            return False
        case Expr("neg", (inner,)):
            return inner.op in ("neg", "number")  # the parser has already joined one sign to a number
        case Expr("add"):
            return _has_like_terms(expr)
        case Expr("mul"):
            constants = [factor for factor in _parts(expr, "mul") if not factor.variables]
            kinds = ["rational" if exact(factor) is not None else factor.name or factor.op for factor in constants]
            return any(kinds.count(kind) > 1 for kind in ("rational", "root", "add", "i"))
        case Expr("div", (top, bottom)):
            return _is_undone_division(top, bottom)
        case _ if expr.variables:
            return False
        case Expr("pow", (base, Expr("number", value=exponent))) if exponent.denominator == 1:
            return base not in (symbol("pi"), symbol("e"))
        case Expr("pow" | "root"):
            return exact(expr) is not None
    return True  # a function of a constant


def _is_undone_division(top: Expr, bottom: Expr) -> bool:
    """6/8 and 13/1 are fractions. 144/12, 2.5/10 and (1 + i)/(1 - i) are divisions."""
    numerator, denominator = exact(top), exact(bottom)
    if numerator is None or not denominator:
        return bottom.op == "add" and not bottom.variables and symbol("i") in bottom.walk()
    if numerator.denominator != 1 or denominator.denominator != 1:
        return True
    return denominator != 1 and numerator != 0 and numerator % denominator == 0


def _has_like_terms(total: Expr) -> bool:
    terms = _parts(total, "add")
    if sum(exact(term) is not None for term in terms) > 1:
        return True
    point = sample_point(total.variables)
    values = [approximate(term, point) for term in terms[:_COMPARED_TERMS] if not _is_stepped(term)]
    return any(simple_ratio(first, second) for first, second in combinations(values, 2))


def _is_stepped(term: Expr) -> bool:
    """Such a term is a multiple of another over whole ranges, so one sample says nothing."""
    return any(node.op in ("floor", "ceiling", "abs") for node in term.walk())


def _parts(expr: Expr, op: str) -> list[Expr]:
    """The terms of a sum or the factors of a product, through brackets and without their signs."""
    if expr.op in (op, "neg"):
        return [part for argument in expr.args for part in _parts(argument, op)]
    return [expr]
