"""The choices that shape a compile."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.backends.cpu.target import Target


@dataclass(frozen=True)
class Options:
    target: Target
    threads: int = 1
    precision: str = "float32"

    @property
    def bf16(self) -> bool:
        """Whether products round their operands to bfloat16. It only pays with the instructions."""
        return self.precision == "bf16" and self.target.bf16_products
