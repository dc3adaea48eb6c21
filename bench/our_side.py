"""A real script that gives up its turn after each step.

python -m bench.our_side [--no-onednn] SCRIPT CONFIG ...
"""

import runpy
import sys
from typing import Any

import common
from bench.measure import end_turn
from models import matmul


class Run(common.Run):
    def end_step(self, *args: Any, **kwargs: Any) -> None:
        end_turn()
        super().end_step(*args, **kwargs)


if __name__ == "__main__":
    matmul.USE_ONEDNN &= "--no-onednn" not in sys.argv
    sys.argv = [word for word in sys.argv[1:] if word != "--no-onednn"]
    common.Run = Run  # type: ignore[misc]
    runpy.run_path(sys.argv[0], run_name="__main__")
