"""500 deliveries at once, each sent twice: is each answered, and does each make exactly one job?"""

import random
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.app.hook import Hook
from tests.running import Service, eventually
from tests.serving import Server, reply

DELIVERIES = 500
SENDERS = 50


def every(service, path):
    items, cursor = [], {}
    while cursor is not None:
        page = service.api.get(path, params={"limit": 500, **cursor}).json()
        items, cursor = items + page["items"], page["next"] and {"cursor": page["next"]}
    return items


def main():
    with (
        tempfile.TemporaryDirectory() as name,
        Server() as files,
        Service(Path(name), allowed_hosts="127.0.0.1") as service,
    ):
        eventually(lambda: "is ready" in service.log.read_text())
        hook = Hook(service)

        def send(number):
            # No file is a model, so that the time is the hooks' and not the converter's.
            url = files.on(f"/{number}.pt", reply(200, f"file {number}"))
            start = time.perf_counter()
            answer = hook.send({"url": url}, message_id=f"delivery-{number}")
            return answer.status_code, time.perf_counter() - start

        numbers = random.Random(0).sample(
            range(DELIVERIES), 2 * DELIVERIES, counts=[2] * DELIVERIES
        )
        start = time.perf_counter()
        with ThreadPoolExecutor(SENDERS) as pool:
            statuses, seconds = zip(*pool.map(send, numbers), strict=True)
        answered = time.perf_counter() - start
        unfinished = {"status": ["queued", "running"], "limit": 1}
        while service.api.get("/v1/jobs", params=unfinished).json()["items"]:
            time.sleep(0.5)
        ended = time.perf_counter() - start
        jobs, deliveries = every(service, "/v1/jobs"), every(service, "/v1/deliveries")
    expected = Counter(f"{number}.pt" for number in range(DELIVERIES))
    made, fetched = Counter(j["name"] for j in jobs), Counter(s.path[1:] for s in files.seen)
    median, slow = statistics.median(seconds), statistics.quantiles(seconds, n=100)[-1]
    print(f"{dict(Counter(statuses))} in {answered:.1f} s, from {SENDERS} senders")
    print(f"reply: median {median:.2f} s, 99% within {slow:.2f} s, slowest {max(seconds):.2f} s")
    print(f"{len(deliveries)} deliveries, {len(jobs)} jobs, {fetched.total()} downloads")
    print(f"lost {(expected - made).total()}, doubled {(made - expected).total()}")
    print(f"all jobs ended after {ended:.0f} s")
    assert (set(statuses), made, fetched) == ({202}, expected, expected)


if __name__ == "__main__":
    main()
