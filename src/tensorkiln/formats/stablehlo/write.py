"""Writing a module as StableHLO text. It needs no MLIR."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.stablehlo.signature import NAME, SIZES
from tensorkiln.formats.stablehlo.writing import (  # noqa: F401  (each enters its forms)
    control,
    dynamic,
    elementwise,
    indexing,
    movement,
    products,
    reductions,
    text,
)
from tensorkiln.formats.stablehlo.writing.writer import Body, Writer
from tensorkiln.formats.staging import staged
from tensorkiln.ir import Module, TensorType
from tensorkiln.ir.graph import public_size


def write(module: Module, path: Path) -> None:
    w = Writer()
    try:
        pieces = _pieces(module, w)
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot write {path}: {error}") from None
    with staged(path) as draft, open(draft, "wb") as file:
        for piece in pieces:
            file.writelines([piece.encode()] if isinstance(piece, str) else text.dense(piece))
    if w.uncompilable:
        warnings.warn(
            f"XLA cannot compile {path}: shapes depend on the data at {next(iter(w.uncompilable))}",
            stacklevel=2,
        )


def _pieces(module: Module, w: Writer) -> Body:
    body, names = module.body, module.input_names + module.output_names
    for name, value in zip(names, body.params + body.results, strict=True):
        if not isinstance(value.type, TensorType):
            raise UnsupportedError(f"'{name}' is not a tensor, and StableHLO has no lists of them")
    params = list(map(w.fresh, body.params))
    w.bind(params)
    results = w.write(body, params, top=True)
    w.ops("func.return", [], *results)
    if w.refused:
        raise UnsupportedError(f"these ops have no StableHLO form: {', '.join(w.refused)}")
    takes = []
    for name, x in zip(module.input_names, params, strict=True):
        attrs: dict[str, Any] = {NAME: name}
        if not text.is_fixed(*x.shape):
            attrs[SIZES] = [str(public_size(size)) for size in x.shape]
        takes.append(f"\n      {x.name}: {x.type} {text.attribute(attrs)}")
    pairs = zip(module.output_names, results, strict=True)
    gives = [f"\n      {x.type} {text.attribute({NAME: name})}" for name, x in pairs]
    # XLA's loaders refine shapes only in a module that has this mark.
    symbolic = any(not text.is_fixed(*x.shape) for x in params)
    return [
        f"module @model attributes {text.attribute({'jax.uses_shape_polymorphism': symbolic})} {{",
        f"\n  func.func public @main({','.join(takes)}\n  ) -> ({','.join(gives)}\n  ) {{",
        *w.pieces,
        "\n  }",
        *(piece for _, function in w.functions.values() for piece in function),
        "\n}\n",
    ]
