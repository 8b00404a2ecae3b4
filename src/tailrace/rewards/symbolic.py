"""Comparing two LaTeX answers with math-verify. It has no time limit, so only algebra.py's processes import it."""

import logging
import re
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import LatexNormalizationConfig, verify
from math_verify.grader import should_treat_as_complex

# math-verify calls a difference zero below this many decimal places. Its own 15 would make 2^-99 equal to 2^-98.
_DIGITS = 1000
# Its list of units has single letters, so it would read 2m as 2. notation.py has already taken the units away.
_NORMALIZATION = LatexNormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none", equations=False
)
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_DECIMAL = re.compile(r"([0-9]*)\.(?=[0-9]|\\overline)([0-9]*)(?:\\overline\{([0-9]+)\})?")

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off


def equal(answer: str, truth: str) -> bool:
    try:
        return _equal(_parse(answer), _parse(truth))
    except MemoryError:
        raise
    except Exception:  # the parser and sympy raise all kinds on what they cannot read
        return False


def warm_up() -> None:
    """The parser builds its tables, and sympy imports its parts, on first use. No response should pay for that."""
    equal(r"\frac{\sqrt{8}}{2}+\sin^{2}(x) \cdot 3", r"(1-x)^{2}\pi")
    equal(r"x^{2}=4y", r"2y=x+1")
    equal(r"(1,2] \cup \{3,4\}", r"1<x \le 2")


def _parse(latex: str) -> Any:
    latex = _DECIMAL.sub(_as_fraction, latex).replace(" percent", r"\%")
    return latex2sympy(
        latex,
        is_real=not should_treat_as_complex(re.sub(r"(?<=[0-9])i", " i", latex)),
        normalization_config=_NORMALIZATION,
        conversion_config=_CONVERSION,
    )


def _as_fraction(match: re.Match[str]) -> str:
    """math-verify rounds decimals to six places. Fractions it compares exactly."""
    whole, fixed, repeating = match.groups("")
    value = Fraction(int(whole + fixed or "0"), 10 ** len(fixed))
    if repeating:
        value += Fraction(int(repeating), 10 ** len(fixed) * (10 ** len(repeating) - 1))
    return rf"{{\frac{{{value.numerator}}}{{{value.denominator}}}}}"


def _equal(answer: Any, truth: Any) -> bool:
    if answer == truth:
        return not answer.has(sympy.nan, sympy.zoo)
    if _is_constant(answer) and _is_constant(truth):
        return _equal_constants(answer.doit(), truth.doit())
    if isinstance(answer, sympy.Eq) and isinstance(truth, sympy.Eq) and _has_no_solution(truth):
        # math-verify compares solutions, by which all such equations are the same.
        ratio = sympy.simplify((answer.lhs - answer.rhs) / (truth.lhs - truth.rhs))
        return bool(ratio.is_number and ratio.is_finite and ratio != 0)
    options = {"numeric_precision": _DIGITS, "float_rounding": _DIGITS, "allow_set_relation_comp": True}
    return bool(verify(truth, answer, **options, timeout_seconds=None, raise_on_error=True))


def _is_constant(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and bool(value.is_number)


def _equal_constants(answer: Any, truth: Any) -> bool:
    """A true difference keeps its size as the precision rises, however small it is. Rounding error shrinks."""
    if answer == truth:
        return not answer.has(sympy.nan, sympy.zoo)
    difference = answer - truth
    if difference.is_Rational:
        return bool(difference == 0)
    coarse, fine = (abs(difference.evalf(digits)) for digits in (30, _DIGITS))
    return bool(fine.is_finite and fine * 10**100 <= coarse)


def _has_no_solution(equation: Any) -> bool:
    if not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in equation.args):
        return False
    try:
        return not sympy.solve(equation, equation.free_symbols)
    except NotImplementedError:
        return True
