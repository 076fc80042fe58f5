"""Each operation and its derivatives, as Triton source. `a` and `b` are the operands, and `r` is the result."""

LOG2_E, LN_2 = 1.4426950408889634, 0.6931471805599453

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

_ANY_DTYPE = {
    **{op: f"{{a}} {sign} {{b}}" for op, sign in (_OPERATORS | _COMPARISONS).items()},
    "neg": "-{a}",
    "abs": "tl.abs({a})",
    "minimum": "tl.minimum({a}, {b})",
    "maximum": "tl.maximum({a}, {b})",
    "at_most": "tl.minimum({a}, {b})",
    "at_least": "tl.maximum({a}, {b})",
    "relu": "tl.maximum({a}, 0)",
    "detach": "{a}",
    "where": "tl.where({a}, {b}, {c})",
}

# Triton's // and % round towards zero.
INTEGER = {
    **_ANY_DTYPE,
    "not": "~{a}",
    "truncdiv": "{a} // {b}",
    "fmod": "{a} % {b}",
    "floordiv": "({a} - floor_remainder({a}, {b})) // {b}",
    "mod": "floor_remainder({a}, {b})",
    "pow": "integer_power({a}, {b})",
}

REAL = {
    **_ANY_DTYPE,
    "div": "{a} / {b}",
    "floor": "tl.floor({a})",
    "ceil": "-tl.floor(-{a})",
    "truncdiv": "truncated(QUOTIENT)",
    "floordiv": "tl.floor(QUOTIENT)",
    "fmod": "{a} - truncated(QUOTIENT) * {b}",
    "mod": "{a} - tl.floor(QUOTIENT) * {b}",
}

# These work in float32, whatever the operands are.
TRANSCENDENTAL = {
    "exp": f"tl.exp2({{a}} * {LOG2_E})",
    "exp2": "tl.exp2({a})",
    "log": f"quick_log2({{a}}) * {LN_2}",
    "log2": "quick_log2({a})",
    "log1p": "log1p({a})",
    "tanh": "tanh({a})",
    "sigmoid": f"1.0 / (1.0 + tl.exp2({{a}} * -{LOG2_E}))",
    "sqrt": "tl.sqrt({a})",
    "rsqrt": "1.0 / tl.sqrt({a})",
    "sin": "tl.sin({a})",
    "cos": "tl.cos({a})",
    "pow": "power({a}, {b})",
}

# For a float32 that is about to be compared or cut to an integer, as a distance is on its way to a bucket. The last bit
# then decides the result.
ROUNDED = {"div": "tl.div_rn({a}, {b})", "sqrt": "tl.sqrt_rn({a})", "log": "tl.log({a})", "log2": "tl.log2({a})"}

# The derivative by each operand. A pair of a condition and None passes a gradient only where the condition holds.
DERIVATIVES: dict[str, tuple[str | tuple[str, None] | None, ...]] = {
    "add": ("1.0", "1.0"),
    "sub": ("1.0", "-1.0"),
    "mul": ("{b}", "{a}"),
    "div": ("1.0 / {b}", "-{r} / {b}"),
    "neg": ("-1.0",),
    "cast": ("1.0",),
    "abs": ("tl.where({a} > 0, 1.0, tl.where({a} < 0, -1.0, 0.0))",),
    "minimum": ("share_of_larger({b}, {a})", "share_of_larger({a}, {b})"),
    "maximum": ("share_of_larger({a}, {b})", "share_of_larger({b}, {a})"),
    "at_most": (("{a} <= {b}", None), ("{a} > {b}", None)),
    "at_least": (("{a} >= {b}", None), ("{a} < {b}", None)),
    "relu": (("{a} > 0", None),),
    "where": (None, ("{a}", None), ("~{a}", None)),
    "mod": ("1.0", "({r} - {a}) / {b}"),
    "fmod": ("1.0", "({r} - {a}) / {b}"),
    "exp": ("{r}",),
    "exp2": (f"{{r}} * {LN_2}",),
    "log": ("1.0 / {a}",),
    "log2": (f"{LOG2_E} / {{a}}",),
    "log1p": ("1.0 / (1.0 + {a})",),
    "tanh": ("tl.fma(-{r}, {r}, 1.0)",),
    "sigmoid": ("tl.fma(-{r}, {r}, {r})",),
    "sqrt": ("0.5 / {r}",),
    "rsqrt": ("-0.5 * {r} * {r} * {r}",),
    "sin": ("tl.cos({a})",),
    "cos": ("-tl.sin({a})",),
    "pow": (
        "tl.where({b} == 0, 0.0, {b} * power({a}, {b} - 1.0))",
        f"tl.where({{a}} == 0, 0.0, {{r}} * tl.log2({{a}}) * {LN_2})",
    ),
}

# Triton's interpreter runs no PTX.
INTERPRETED_HELPERS = {"quick_log2": "(x):\n    return tl.log2(x)"}
HELPERS = {
    # One instruction in place of 25, and within 2^-22 of the exact value, or two rounding steps.
    "quick_log2": """(x):
    return tl.inline_asm_elementwise("lg2.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)""",
    "floor_remainder": """(a, b):
    rest = a % b
    return tl.where((rest != 0) & ((rest ^ b) < 0), rest + b, rest)""",
    "integer_power": """(a, b):
    result = tl.where((b & 1) != 0, a, 1)
    a = a * a
"""
    + "".join(
        f"    result = tl.where((b & {1 << bit}) != 0, result * a, result)\n    a = a * a\n" for bit in range(1, 6)
    )
    + "    return tl.where((b < 0) & (tl.abs(result) != 1), 0, result)",
    "truncated": """(x):
    return tl.where(x < 0, -tl.floor(-x), tl.floor(x))""",
    "share_of_larger": """(a, b):
    return tl.where(a > b, 1.0, tl.where(a == b, 0.5, 0.0))""",
    "log1p": f"""(x):
    series = x * tl.fma(tl.fma(tl.fma(x, -0.25, {1 / 3}), x, -0.5), x, 1.0)
    return tl.where(tl.abs(x) < 0.03, series, tl.log2(1.0 + x) * {LN_2})""",
    # Near 0 the exponential form cancels, and a large cap would magnify that.
    "tanh": f"""(x):
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, {62 / 2835}, {-17 / 315}), square, {2 / 15}), square, {-1 / 3})
    far = 1.0 - 2.0 / (1.0 + tl.exp2(x * {2 * LOG2_E}))
    return tl.where(square < 0.09, tl.fma(series * square, x, x), far)""",
    "power": """(a, b):
    size = tl.where(b == 0, 1.0, tl.exp2(b * tl.log2(tl.abs(a))))
    sign = tl.where(tl.floor(b) != b, float("nan"), tl.where(tl.floor(b * 0.5) * 2.0 != b, -1.0, 1.0))
    return tl.where(a < 0, size * sign, size)""",
}
