import os

import pytest

from tests.chaos.trial import run_trial


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a disk needs root")
@pytest.mark.timeout(400)
@pytest.mark.parametrize("backends", ["sqlite", "mongodb-and-s3"])
def test_the_promises_hold_through_a_short_trial(tmp_path, backends, request):
    services = (
        {}
        if backends == "sqlite"
        else {name: request.getfixturevalue(name) for name in ("mongodb_uri", "s3")}
    )
    figures, violations = run_trial(
        tmp_path, runs=60, fault_count=4, store_fault_count=5, seed=1, clients=6, **services
    )
    assert violations == []
    assert figures["runs: COMPLETED"] >= 40
    assert sum(name.startswith("faults:") for name in figures) == 8
    assert figures["uploads: 200"] >= 10
    assert figures["liveness probes"] >= 30
