"""The reward: whether an expression reaches the target with the given numbers. It is parsed, and never run."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

OPERATORS: dict[type[ast.operator], Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
SIGNS = str.maketrans("\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}\N{MINUS SIGN}", "*/-")


def score(response: str, message: dict[str, Any], numbers: list[int], target: int) -> dict[str, float]:
    """Only the last answer after the thinking counts. `answered` is logged, and earns nothing."""
    answers = re.findall(r"<answer>([^<]*)</answer>", message["content"])
    return {"reward": float(bool(answers) and solves(answers[-1], numbers, target)), "answered": float(bool(answers))}


def solves(answer: str, numbers: list[int], target: int) -> bool:
    expression = re.sub(rf"= ?{target}$", "", " ".join(answer.translate(SIGNS).split()))
    if not re.fullmatch(r"[0-9+\-*/() ]{1,200}", expression):
        return False
    if sorted(map(int, re.findall("[0-9]+", expression))) != sorted(numbers):
        return False
    try:
        return value(ast.parse(expression, mode="eval").body) == target
    except (SyntaxError, ValueError, ZeroDivisionError):
        return False


def value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int(number)):
            return Fraction(number)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -value(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](value(left), value(right))
    raise ValueError("not arithmetic")
