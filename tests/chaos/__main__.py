"""python -m tests.chaos --runs 1000 --faults 50 --seed 1 [--mongodb-and-s3]"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.chaos.trial import run_trial
from tests.support.services import variables_of

parser = argparse.ArgumentParser(description="Breaks a cluster of three nodes, and checks its promises.")
parser.add_argument("--runs", type=int, default=200, help="at least this many")
parser.add_argument("--faults", type=int, default=10, help="of nodes and of Redis")
parser.add_argument("--store-faults", type=int, help="of the disk and the store; default: half as many")
parser.add_argument("--seed", type=int, default=1, help="fixes the faults and the prompts, not the timing")
parser.add_argument("--clients", type=int, default=8, help="sessions at work at once")
parser.add_argument("--mongodb-and-s3", action="store_true", help="needs `scripts/services start mongodb s3`")
options = parser.parse_args()
if os.geteuid():
    parser.error("it needs root, to mount a disk of its own")
store_faults = options.faults // 2 if options.store_faults is None else options.store_faults

mongodb_uri = s3 = None
if options.mongodb_and_s3:
    try:
        mongodb_uri = variables_of("mongodb", "MONGODB_URI")["MONGODB_URI"]
        variables = variables_of("s3", "PI_WORKSPACE_S3_ENDPOINT")
    except pytest.skip.Exception as missing:
        sys.exit(str(missing))
    s3 = {name: value for name, value in variables.items() if name.startswith("PI_WORKSPACE_")}

directory = Path(tempfile.mkdtemp(prefix="chaos-"))
figures, violations = run_trial(
    directory, options.runs, options.faults, store_faults, options.seed, options.clients, mongodb_uri, s3
)
for name, value in sorted(figures.items()):
    print(f"{value:>8}  {name}")
print(*violations, f"{len(violations)} violations", sep="\n")
if violations:
    sys.exit(f"The logs, the faults and what each client saw are in {directory}")
shutil.rmtree(directory)
