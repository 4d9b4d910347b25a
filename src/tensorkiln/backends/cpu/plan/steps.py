"""A program as a tree of steps: kernel launches, checks, branches and loops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.backends.cpu.kernels.kernel import Launch
from tensorkiln.backends.cpu.plan.storage import View
from tensorkiln.ir import Check, Dim, Symbol


@dataclass
class Branch:
    condition: View
    then: list[Step]
    otherwise: list[Step]


@dataclass
class While:
    condition: View
    body: list[Step]


@dataclass
class Repeat:
    counter: Symbol
    length: Dim
    body: list[Step]


Step: TypeAlias = Launch | Check | Branch | While | Repeat
