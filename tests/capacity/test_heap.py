import platform
import subprocess
import sys

import pytest

# In a process of its own, since other tests change the heap too.
PROGRAM = """
import asyncio
from pathlib import Path
from delphi_agent.capacity import heap

def resident_megabytes():
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) >> 10

blocks = [b"x" * 50_000 for _ in range(2000)]
blocks = blocks[49::50]  # these pin the freed ones in the middle of the heap
before = resident_megabytes()
heap.TRIM_SECONDS = 0
asyncio.run(heap.trim_heap())
print(before - resident_megabytes())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_memory_that_is_freed_in_the_middle_of_the_heap_goes_back_to_the_system():
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM])) > 70
