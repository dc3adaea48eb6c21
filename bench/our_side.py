"""A real script that gives up its turn after each step, and saves no weights.

python -m bench.our_side [--no-onednn] SCRIPT CONFIG ...
"""

import json
import runpy
import statistics
import sys
from typing import Any

from bench.measure import end_turn
from plainloop.models import cpu
from plainloop.plumbing import run


class TimedRun(run.Run):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sampled_tokens: list[float] = []  # in a reply, at each step

    def end_step(self, metrics: Any, samples: Any) -> None:
        super().end_step(metrics, samples)  # first, since it stops the step's clock
        self.sampled_tokens.append(metrics.get("tokens", 0))
        end_turn()

    def checkpoint(self) -> None:
        """TRL's side saves nothing either, and a large model's would take longer than its steps."""

    def finish(self, results: Any) -> Any:
        """In place of final/, write what sides.py compares with TRL's work."""
        model: Any = self.model
        given = [
            len(row.prompt_ids) + len(reply) for row in self.data.train for reply in row.replies
        ]
        work = {
            "tokens": statistics.fmean(given or self.sampled_tokens),
            "trained": sum(p.numel() for p in model.parameters() if p.requires_grad),
            "dtype": str(model.compute_dtype),
        }
        (self.folder / "work.json").write_text(json.dumps(work))
        return results


def run_script(words: list[str], run_class: type[run.Run]) -> None:
    sys.argv = words
    run.Run = run_class  # type: ignore[misc]
    runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    cpu.USE_ONEDNN &= "--no-onednn" not in sys.argv
    run_script([word for word in sys.argv[1:] if word != "--no-onednn"], TimedRun)
