"""Python runs this at its start if this folder is on PYTHONPATH, so it also reaches `--workers`."""

import sys

if "delphi_agent.cli" in sys.orig_argv:
    from tests import loop_guard

    loop_guard.install()
