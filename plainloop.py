"""Makes a clone importable as the package `plainloop`, whatever its folder is called.

Our files say `from plainloop.models import lora`, so they never clash with a `models` or a `common`
of your own. Once installed, the package is this same folder, and this file is not used.
Editors do not run it, so for them .editor/plainloop/ has a link to each module.
"""

import runpy
from pathlib import Path

__path__ = [str(Path(__file__).resolve().parent)]  # a module that has this is a package

from plainloop.__init__ import UserError, run  # noqa: E402, F401

if __name__ == "__main__":
    runpy.run_module("plainloop.__main__", run_name="__main__")
