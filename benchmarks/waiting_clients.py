"""A status call while 200 clients wait or stream, against the same with none."""

import socket
import statistics
import time
from contextlib import ExitStack, contextmanager

import httpx
import psutil

from benchmarks.production import production, size
from tests.running import KEY

ROUNDS, CALLS = 2, 150
WAYS = {"none": None, "waiting": "?wait=600", "streaming": "/events"}


@contextmanager
def clients(service, jobs, ending):
    """One for each job. They are bare sockets, so that this process has nothing to do for them."""
    url = httpx.URL(service.url)
    with ExitStack() as stack:
        opened = [stack.enter_context(socket.create_connection((url.host, url.port))) for _ in jobs]
        for client, job in zip(opened, jobs, strict=True):
            head = f"GET /v1/jobs/{job}{ending} HTTP/1.1\r\nHost: {url.host}\r\n"
            client.sendall(f"{head}Authorization: Bearer {KEY}\r\n\r\n".encode())
        settle(service)
        yield
        for job in jobs:
            service.api.post(f"/v1/jobs/{job}/cancel").raise_for_status()
        for client in opened:  # each was really held, and hears of its job's end
            client.settimeout(60)
            heard = b""
            while b'"cancelled"' not in heard:
                heard += (more := client.recv(65536))
                assert more, heard


def settle(service):
    """Until the API has taken in all the requests."""
    process = psutil.Process(service.process.pid)
    while process.cpu_percent(0.3) > 20:
        pass


def status_seconds(service, job):
    start = time.perf_counter()
    service.job(job)
    return time.perf_counter() - start


def main():
    count, seconds, connections = size(200), {way: [] for way in WAYS}, dict.fromkeys(WAYS, 0)
    with production() as (service, servers, model):
        asked = service.queue(model)
        for way, ending in [*WAYS.items()] * ROUNDS:
            jobs = [service.queue(model) for _ in range(count if ending else 0)]
            with clients(service, jobs, ending):
                seconds[way] += [status_seconds(service, asked) for _ in range(CALLS)]
                held = servers.database.connections(service.settings["database_url"])
                connections[way] = max(connections[way], held)
    alone = statistics.mean(seconds["none"])
    print(f"{count} clients (the aim: a ratio of at most 2, and no connection for each)")
    for way, times in seconds.items():
        mean, slow = statistics.mean(times), statistics.quantiles(times, n=20)[-1]
        print(
            f"{way:10} mean {mean * 1e3:.1f} ms, 95% within {slow * 1e3:.1f} ms: "
            f"ratio {mean / alone:.2f}, {connections[way]} database connections"
        )


if __name__ == "__main__":
    main()
