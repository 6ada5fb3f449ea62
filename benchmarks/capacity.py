"""What a job and an idle worker cost PostgreSQL and Redis.

One real job's events are recorded. Workers with a stand-in for the converter then repeat them as
fast as they can, so the time is all the service's. The argument is the number of jobs.
"""

import re
import time
from collections import Counter
from contextlib import contextmanager

from benchmarks.production import batch, cpu_used, milliseconds_each, production, size
from modelkiln import Converter, Spec
from tests.running import eventually
from tests.stand_in import Recording

WATCH_SECONDS = 5
_LOGGED = re.compile(r"LOG:  (?:statement|execute [^:]+): (\w+)")


def record(model):
    events, file = [], model.with_name("recording.json")
    with Converter() as converter:
        out, spec = model.with_name("out"), Spec(target="onnx")
        report = converter.convert(model, out, spec, on_event=events.append)
    assert report.status == "succeeded"
    file.write_bytes(Recording.dump_json((events, report)))
    print(
        f"the job has {len(events)} events, of {file.stat().st_size / 1e3:.0f} kB with its report"
    )
    return str(file)


@contextmanager
def traffic(servers):
    """Gives a Counter, which after the block has what the two servers were asked."""
    database, counts, log = servers.database, Counter(), servers.database.folder / "log"

    def log_statements(which):
        database.run(f"ALTER SYSTEM SET log_statement = '{which}'")
        database.run("SELECT pg_reload_conf()")

    def commands():
        return servers.broker.client.info("stats")["total_commands_processed"]

    log_statements("all")
    start, before = log.stat().st_size, commands()
    yield counts
    counts["Redis commands"] = commands() - before
    verbs = Counter(_LOGGED.findall(log.read_bytes()[start:].decode(errors="replace")))
    log_statements("none")
    counts["transactions"], counts["commits"] = verbs["BEGIN"], verbs["COMMIT"]
    counts["statements"] = sum(verbs[v] for v in ("SELECT", "INSERT", "UPDATE", "DELETE"))


def watch(servers):
    with traffic(servers) as counts:
        time.sleep(WATCH_SECONDS)
    return counts


def show(what, counts, each):
    print(f"{what}: " + ", ".join(f"{count / each:.1f} {name}" for name, count in counts.items()))


def stored(service, servers):
    query = "SELECT pg_database_size(current_database()), pg_current_wal_lsn() - '0/0'"
    [row] = servers.database.run(query, service.settings["database_url"])
    return Counter(dict(zip(("kB of tables", "kB of write-ahead log"), map(int, row), strict=True)))


def files(model, first, count):
    """Each differs, as real uploads do."""
    for number in range(first, first + count):
        (file := model.with_name(f"{number}.pt")).write_text(f"model {number}")
        yield file


def rest(service, servers, model, stand_in):
    api = watch(servers)
    show("an idle API, a second", api, WATCH_SECONDS)
    worker = service.add_worker(stand_in=stand_in).wait_until_ready()
    time.sleep(1)
    with cpu_used(service, servers, [worker]) as used:
        idle = watch(servers)
    show("an idle worker, a second", idle - api, WATCH_SECONDS)
    print(f"  CPU ms a second, with the API: {milliseconds_each(used, WATCH_SECONDS)}")
    connections = servers.database.connections(service.settings["database_url"])
    clients = servers.broker.client.info("clients")["connected_clients"] - 1
    print(f"  connections, with the API: {connections} to PostgreSQL, {clients} to Redis")
    model.with_name("held.pt").write_text(f"hold {(gate := model.with_name('gate'))}")
    job = service.queue(model.with_name("held.pt"))
    eventually(lambda: service.log_of(job, "inspect"))
    show("a running job that says nothing, a second", watch(servers) - idle, WATCH_SECONDS)
    gate.touch()
    service.wait(job)
    return worker


def main():
    jobs = size(200)
    with production() as (service, servers, model):
        stand_in = {"recording": record(model)}
        workers = [rest(service, servers, model, stand_in)]
        with traffic(servers) as counts:
            batch(service, files(model, 0, jobs // 4))
        show("a job, from its upload to its end", counts, jobs // 4)

        workers.append(service.add_worker(stand_in=stand_in).wait_until_ready())
        before = stored(service, servers)
        with cpu_used(service, servers, workers) as used:
            seconds = batch(service, files(model, jobs, jobs))
        show("a job leaves", stored(service, servers) - before, jobs * 1000)
        print(f"{jobs / seconds:.1f} jobs a second. CPU ms a job: {milliseconds_each(used, jobs)}")
        print(f"one core of PostgreSQL would carry {jobs / used['PostgreSQL']:.0f} jobs a second")

        for worker in workers:
            worker.stop()
        queue, client = "modelkiln:jobs.default", servers.broker.client
        for _ in range(50):
            service.queue(model, target="onnx")
        each = client.memory_usage(queue, samples=0) / client.llen(queue)
        print(f"a queued job takes {each:.0f} bytes in Redis")


if __name__ == "__main__":
    main()
