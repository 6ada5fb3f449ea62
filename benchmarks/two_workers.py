"""A batch of small jobs on two workers, against one. The argument is the size of the batch."""

import statistics

from benchmarks.production import batch, cpu_used, milliseconds_each, production, size

ROUNDS = 2


def main():
    jobs, seconds = size(20), {"one": [], "two": []}
    with production() as (service, servers, model):
        workers = [service.add_worker("--pool", pool) for pool in ("one", "two", "two")]
        for worker in workers:
            worker.wait_until_ready()
        for pool in seconds:
            batch(service, [model] * 2, pool=pool)
        for pool in [*seconds] * ROUNDS:
            with cpu_used(service, servers, workers) as used:
                seconds[pool].append(batch(service, [model] * jobs, pool=pool))
            print(
                f"{pool}: {seconds[pool][-1]:.1f} s. CPU ms a job: {milliseconds_each(used, jobs)}"
            )
    one, two = map(statistics.mean, seconds.values())
    print(f"{jobs} jobs: two workers are {one / two:.2f} times as fast as one (the aim: 1.7)")


if __name__ == "__main__":
    main()
