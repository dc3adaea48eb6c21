"""torchrun, with the same arguments, but its ranks are forked and not started afresh.

They are still processes of their own that talk over gloo. Only the seconds that each would spend
importing torch are saved. Tests of how a job starts or exits use torchrun itself.
"""

import gc
import sys
from pathlib import Path

import torch._dynamo  # noqa: F401  every optimizer imports it
import torch.distributed.nn  # noqa: F401
from torch.distributed.run import main

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
gc.freeze()  # or each rank would walk, and so copy, all that has been imported
main(["--start-method=fork", "--run-path", *sys.argv[1:]])
