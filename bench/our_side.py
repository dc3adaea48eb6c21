"""A real script that gives up its turn after each step, and saves no weights.

python -m bench.our_side [--no-onednn] SCRIPT CONFIG ...
"""

import json
import runpy
import statistics
import sys
from typing import Any
from unittest.mock import patch

from bench.measure import end_turn
from plainloop.models import cpu
from plainloop.plumbing import job, run


class TimedRun(run.ManagedRun):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sampled_tokens: list[float] = []  # in a reply, at each step

    def log(self, step: int, metrics: Any, samples: Any = ()) -> Any:
        logged = super().log(step, metrics, samples)  # first, since it stops the step's clock
        self.sampled_tokens.append(metrics.get("tokens", 0))
        end_turn()
        self.start_clock()
        return logged

    def save(self) -> None:
        """TRL's side saves nothing either, and a large model's would take longer than its steps."""

    def finish(self, model: Any, more: Any = None) -> Any:
        """In place of final/, write what sides.py compares with TRL's work."""
        given = [len(row.prompt_ids) + len(reply) for row in datasets[-1] for reply in row.replies]
        work = {
            "tokens": statistics.fmean(given or self.sampled_tokens),
            "trained": sum(p.numel() for p in model.parameters() if p.requires_grad),
            "dtype": str(model.compute_dtype),
        }
        (self.folder / "work.json").write_text(json.dumps(work))
        return {}


datasets: list[Any] = []  # the training rows of each run


def run_script(words: list[str], run_class: type[run.ManagedRun]) -> None:
    start_run = job.Job.start_run

    def noting_rows(self: job.Job, *args: Any, **options: Any) -> Any:
        datasets.append(self.data.train)
        return start_run(self, *args, **options)

    sys.argv = words
    with (
        patch.object(job, "ManagedRun", run_class),
        patch.object(job.Job, "start_run", noting_rows),
    ):
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    cpu.USE_ONEDNN &= "--no-onednn" not in sys.argv
    run_script([word for word in sys.argv[1:] if word != "--no-onednn"], TimedRun)
