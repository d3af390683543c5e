"""The realign family. Loops are `while` loops: Triton 3.6's interpreter cannot run a `range` of tensors."""

from specdec_kernels.triton.accept import accept
from specdec_kernels.triton.move_rows import move_rows
from specdec_kernels.triton.move_slots import move_slots
from specdec_kernels.triton.plan_slots import plan_slots

__all__ = ["accept", "move_rows", "move_slots", "plan_slots"]
