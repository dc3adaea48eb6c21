"""A real script that gives up its turn after each step.

python -m bench.our_side [--no-onednn] SCRIPT CONFIG ...
"""

import runpy
import sys
from typing import Any

from bench.measure import end_turn
from plainloop.models import cpu
from plainloop.plumbing import run


class Run(run.Run):
    def end_step(self, *args: Any, **kwargs: Any) -> None:
        super().end_step(*args, **kwargs)  # first, since it stops the step's clock
        end_turn()


if __name__ == "__main__":
    cpu.USE_ONEDNN &= "--no-onednn" not in sys.argv
    sys.argv = [word for word in sys.argv[1:] if word != "--no-onednn"]
    run.Run = Run  # type: ignore[misc]
    runpy.run_path(sys.argv[0], run_name="__main__")
