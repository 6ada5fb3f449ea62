"""A signed delivery is stored whatever the queue holds, and its jobs wait for capacity."""

import pytest

from app.hooks import deliveries
from app.senders.base import Model
from app.senders.standard import SavedModel
from app.storage import background_tasks
from app.storage.tables import Delivery
from app.web import specs
from tests.app.sites import Site, database_only
from tests.serving import new_secret, signed

SECRET = new_secret()


class Limited:
    def __init__(self, api, worker):
        self.api, self.backend = api, worker.backend
        hook = api.post("/v1/hooks", json={"kind": "standard", "secret": SECRET}).json()
        self._url = f"/v1/hooks/{hook['id']}/deliveries"

    def send(self, name):
        body = {"url": "https://files.invalid/m.pt", "name": name}
        answer = self.api.post(self._url, **signed(SECRET, body))
        assert answer.status_code == 202
        return answer.json()

    def plan(self, times):
        for _ in range(times):
            if lease := background_tasks.claim(self.backend, Delivery):
                deliveries.plan(lease)

    def queued(self):
        return self.api.get("/v1/jobs?status=queued").json()["items"][::-1]

    def end_the_oldest(self):
        self.api.post(f"/v1/jobs/{self.queued()[0]['id']}/cancel").raise_for_status()


@pytest.fixture
def limited(tmp_path, urls):
    site = Site(tmp_path, max_queued=2, retry_seconds=1e-6, **database_only(urls))
    with site.serving() as both:
        yield Limited(*both)


def test_deliveries_past_the_limit_wait_and_make_their_jobs_in_order(limited):
    receipts = [limited.send(name) for name in "abcd"]
    assert [receipt["status"] for receipt in receipts] == ["accepted"] * 2 + ["queued"] * 2
    assert "MODELKILN_MAX_QUEUED" in receipts[2]["reason"]
    for names in ("ab", "bc", "cd"):
        limited.plan(7)  # more than a look-up has tries
        assert "".join(job["name"] for job in limited.queued()) == names
        limited.end_the_oldest()
    last = limited.api.get(f"/v1/deliveries/{receipts[3]['id']}").json()
    assert (last["status"], last["reason"], len(last["jobs"])) == ("accepted", None, 1)


def test_a_new_delivery_does_not_take_the_room_that_an_earlier_one_waits_for(limited):
    for name in "abc":
        limited.send(name)
    limited.end_the_oldest()
    assert limited.send("d")["status"] == "queued"
    limited.plan(3)
    assert [job["name"] for job in limited.queued()] == ["b", "c"]


def test_a_delivery_that_is_sent_again_by_hand_is_held_to_the_limit(limited):
    first, _ = limited.send("a"), limited.send("b")
    limited.api.post(f"/v1/deliveries/{first['id']}/retry").raise_for_status()
    limited.plan(2)
    assert len(limited.queued()) == 2


def test_a_delivery_of_several_models_waits_until_all_of_them_fit(limited, monkeypatch):
    limited.send("one")
    model = Model("m.pt", "https://files.invalid/m.pt", specs.validate({}))
    monkeypatch.setattr(SavedModel, "models", lambda *_: [model, model])
    assert limited.send("two")["status"] == "queued"
    limited.end_the_oldest()
    limited.plan(1)
    assert len(limited.queued()) == 2
