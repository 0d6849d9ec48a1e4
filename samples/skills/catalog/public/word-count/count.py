#!/usr/bin/env python3
import json
import os
from pathlib import Path

path = json.loads(os.environ["PI_SKILL_ARGS_JSON"])["path"]
print(f"{path} has {len(Path(path).read_text().split())} words")
