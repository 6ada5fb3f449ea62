"""The short form of tests/long/test_faults.py: each kind of fault, once."""

import pytest

from tests import faults

pytestmark = pytest.mark.long


def test_every_accepted_job_ends_once_whatever_is_killed(tmp_path, servers):
    with faults.Run(tmp_path, servers, lease_seconds=6) as run:
        for fault in (*faults.OF_THE_SERVERS, faults.pause_a_worker, faults.kill_a_worker):
            run.strike(fault, jobs=2)
        figures = run.check()
    print(figures)
    assert figures["jobs"] >= 14
