import numpy as np
import pytest
from pass_support import build, parse, tensor

from tensorkiln import ops
from tensorkiln.errors import ModelError
from tensorkiln.ir import Symbol, dims
from tensorkiln.ir.text import format_module
from tensorkiln.ir.text_parser import parse_module
from tensorkiln.ir.types import DTYPES, FLOATS
from tensorkiln.ir.verify import VerificationError

EVERYTHING = r"""module(%0 "a \"b\"\n": float32[n, size("min")], %1 "l": list<int8[?, 3]>) -> ("y") {
  check min(512, n) == n "too long"
  %2 "t": float32[size("min"), n] = transpose(%0) {perm=(1, 0)} from "T_1" on "gpu:0"
  %3: int64[] = sizes() {dtype=int64, shape=(), values=(n*n-2*div(n+1, 3)-7)}
  read_sizes(%3) {defines=(@signed("?0"))}
  %4: resource<bool[2]> = custom(%1) {attributes=(-0.0, 1e-07, -inf, nan, none, true, bytes "AP8=", float16[2] (0.5, -inf)), kernel=opaque, types=(type resource<bool[2]>)}
  %5: float32[100] = constant() {value=float32[100] elided}
  %6: float32[100] = scan(%5) {length=max(0, signed("?0"))}
    region(%7: int64[], %8: float32[100]) {
      return %8
    }
  return %6
}
"""  # noqa: E501


def test_text_parses_back():
    assert format_module(parse(EVERYTHING)) == EVERYTHING


@pytest.mark.parametrize("dtype", sorted(DTYPES.values(), key=str), ids=str)
@pytest.mark.parametrize("size", [0, 50, 500])
def test_constants_keep_every_bit(dtype, size):
    bits = np.random.default_rng(0).integers(0, 256, size * dtype.itemsize, np.uint8)
    array = bits % 2 == 0 if dtype.name == "bool" else bits.view(dtype)
    if dtype in FLOATS:
        with np.errstate(invalid="ignore"):
            array = array[array == array]
    module = parse(format_module(build(lambda b: b.constant(array[::-1])), full=True))
    assert module.body.results[0].constant.tobytes() == array[::-1].tobytes()


def test_fresh_symbols_print_alike_whatever_their_numbers():
    def text(first):
        def function(b, x):
            symbols = [Symbol(f"?{first + i}") for i in range(2)]
            b.emit_all(ops.read_sizes, x, defines=symbols)
            p, q = (symbol.dim for symbol in symbols)
            b.require_equal(p, q, f"{p} is not {q}")
            return b.iota(p + 2 * q + dims.minimum(p, q))

        return format_module(build(function, tensor(2, dtype="int64")))

    assert text(9) == text(20)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "ends early"),
        ("module() {\n %a = launch() return }", "line 2: launch is not a known op"),
        ("module() { return %a }", "%a is not a known value"),
        ("module(%a: int8[], %a: int8[]) { return }", "defined twice"),
        ("module(%a: int8[__import__('os')]) { return }", "expected ,"),
        ("module(%a: int8[2]) { %b = transpose(%a) return }", "needs the attribute perm"),
        ("module() { %a = constant() {value=int8[2] (1)} return }", "line 1"),
    ],
)
def test_bad_text(text, message):
    with pytest.raises(ModelError, match=message):
        parse_module(text, ops.KINDS)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%y: float32[3] = exp(%x)", r"its rule gives float32\[n\]"),
        ("%y: float32[n] = add(%x, %c)", "breaks its type rule"),
        ("%y = iota() {length=m}", "size m, which nothing has bound"),
        ("%y = iota() {length=k}  read_sizes(%c) {defines=(@k)}", "size k"),
        ("read_sizes(%c) {defines=(@n)}  %y = exp(%x)", "binds n a second time"),
        ('check k == 1 "no"  %y = exp(%x)', "a check"),
        (
            "%z = scan(%x) {length=1} region(%i: int64[], %s: float32[n]) { return %s }"
            "%y = exp(%s)",
            "not defined before its use",
        ),
    ],
)
def test_the_verifier_refuses(body, message):
    with pytest.raises(VerificationError, match=message):
        parse(f"module(%x: float32[n], %c: int64[]) {{ {body} return %y }}")
