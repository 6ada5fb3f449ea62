"""100 jobs, with the default lease, through two rounds of every fault. `-s` shows the figures."""

import random

import pytest

from app.settings import Settings
from tests import faults

pytestmark = pytest.mark.long

JOBS = 100


def test_a_hundred_jobs_each_end_once_whatever_is_killed(tmp_path, servers):
    plan = [*faults.OF_THE_SERVERS, faults.pause_a_worker, faults.replace_a_worker] * 2
    random.Random(0).shuffle(plan)
    with faults.Run(tmp_path, servers, Settings.model_fields["lease_seconds"].default) as run:
        for fault in plan:
            run.strike(fault, jobs=JOBS // len(plan))
        run.settle()
        run.send(JOBS - len(run.accepted))
        figures = run.check()
    print(figures)
    assert figures["jobs"] >= JOBS
    assert max(figures["seconds"]["from a worker's death until its job restarts"]) < 60
