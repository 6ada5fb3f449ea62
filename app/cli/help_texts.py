"""What each command says of itself in `--help` and on the manual's page of commands.

A description is printed as it is wrapped here, and must also read as Markdown.
"""

from __future__ import annotations

import argparse
import inspect
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

DATA_DIR = "the service's data directory (default: `MODELKILN_DATA_DIR`, or `./modelkiln-data`)"


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    description: str
    exit_statuses: Mapping[str, str]

    def add_to(
        self, commands: argparse._SubParsersAction[argparse.ArgumentParser]
    ) -> argparse.ArgumentParser:
        statuses = [
            textwrap.fill(meaning, 79, initial_indent=f"  {status:10}", subsequent_indent=" " * 12)
            for status, meaning in self.exit_statuses.items()
        ]
        return commands.add_parser(
            self.name,
            help=self.summary,
            description=inspect.cleandoc(self.description),
            epilog="\n".join(["exit status:", *statuses]) if statuses else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )


_UNREACHABLE = "The call or a setting is wrong, or a server cannot be reached."
_OF_A_SERVER = {"0": "SIGTERM or Ctrl-C stopped it.", "2": "It could not start. One line says why."}

CONVERT = Command(
    "convert",
    "convert one model, with no service",
    """
    Converts one model on this machine, in a confined process. It needs no
    service. It shows the stages on standard error and then prints the report,
    in colour on a terminal unless `NO_COLOR` is set.

    The folder `--out` receives the artifacts, the report as `report.json` and
    `report.md`, each stage's log in `logs/` and its IR dumps in `dumps/`. An
    earlier result in that folder is replaced once the new one is complete, and
    its recipe is followed if it fits the model. A file that you made or edited
    is never replaced.

    `--minShapes`, `--optShapes`, `--maxShapes` and `--shapes` are written as
    for trtexec. With `--input` or a spec's `inputs`, they add to those inputs by
    name, and a shape that is given twice must agree, except where it has -1.
    Used alone, they define the inputs in the order of `--optShapes`. Unlike for
    trtexec, you must then list every input, and for TorchScript use the names
    or the order of its arguments.
    """,
    {
        "0": "The model was converted.",
        "1": "The conversion failed, and the report says why.",
        "2": "The call is wrong, a file of yours is in the way, or the disk is full.",
        "130, 143": "Ctrl-C or SIGTERM stopped it. An earlier result is left as it was.",
    },
)
INSPECT = Command(
    "inspect",
    "say what a model file is, without running it",
    """
    Prints a model's kind, signature and operators, and a spec for you to edit.
    The model is loaded in a confined process, but it is not run. For TorchScript
    it also prints the archive's format, which torch wrote it, and which releases
    of torch would reject it.
    """,
    {
        "0": "The model was inspected.",
        "1": "The file cannot be loaded.",
        "2": "The call is wrong, or the temporary folder is full.",
    },
)
VALIDATE = Command(
    "validate",
    "check a downloaded job's files, and its engine on this machine's GPU",
    """
    Checks every artifact in a job's folder against the hashes in `report.json`,
    and then runs the `validate` stage on this machine's GPU, in a confined
    process. It changes nothing in the folder.

    An engine loads only in the TensorRT version and on the kind of GPU that it
    was built for. If it does not load here, use `--rebuild`, which builds a new
    engine from `model.onnx` with the job's options and cures. For a job that has
    no engine, one is always built. These builds use no timing cache, and the
    command does not search for new cures.

    The expected results come from `checks.npz`, or from its copy in
    `device.zip`. For an fp32 job that has neither, new test inputs are generated
    at the shapes that the job verified, and `model.onnx` is the reference.

    If the engine disagrees, the failure names the first node that differs. It
    names that node's source line too if the job's dump `origins.jsonl` is under
    `dumps/`. `modelkiln convert` writes it there. For a job of the service,
    download it from `/v1/jobs/JOB/stages/verify/dumps/origins.jsonl`.
    """,
    {
        "0": "The files are intact, and the engine ran here and agreed.",
        "1": "A file is missing or damaged, or the engine does not load or disagrees.",
        "2": "The call is wrong, the disk is full, or `DIR` holds no successful job "
        "for TensorRT or ONNX.",
        "3": "The files are intact, but nothing ran for lack of a GPU, TensorRT or "
        "expected results.",
    },
)
EXPLAIN = Command(
    "explain",
    "say what a failure or warning code means, and what to do",
    """
    Prints the page of a failure or warning code, which says what the code means
    and what to do about it, with examples. With no code, it lists them all.
    """,
    {
        "0": "The page or the list was printed.",
        "2": "The call is wrong. For an unknown code, it names the nearest one.",
    },
)
SERVE = Command(
    "serve",
    "run the API and the dashboard, and by default a worker",
    """
    Runs the HTTP API, the dashboard, and one worker of the pool `default`, which
    it restarts if it dies. With no settings, it keeps everything in its data
    directory and needs no other server. It migrates the database as it starts.

    Unless `MODELKILN_ADMIN_KEY` is set, the first start writes the operator's
    key to `admin.key` in the data directory, and each start without `--json`
    logs a link that signs you in to the dashboard.
    """,
    _OF_A_SERVER,
)
WORKER = Command(
    "worker",
    "run one worker",
    """
    Runs one more worker, which converts the jobs of its pool. On the API's
    machine it needs the same data directory. On another machine it needs the
    API's `MODELKILN_DATABASE_URL`, `MODELKILN_BROKER_URL` and
    `MODELKILN_STORAGE_URL`, and it does not start there unless it can confine
    models or `MODELKILN_ALLOW_UNCONFINED=1` is set.

    It logs each stage of each job to standard error. On SIGTERM or Ctrl-C it
    hands its running jobs back to the queue.
    """,
    _OF_A_SERVER,
)
KEYS = Command(
    "keys",
    "make, list and revoke the API's keys",
    """
    Manages the keys of every project. It works on the database directly, so it
    needs the service's settings or data directory, but no key and no running API.
    """,
    {"0": "The action was done.", "2": _UNREACHABLE},
)
CREATE_KEY = Command(
    "create",
    "make a key, and its project if that is new",
    """
    Makes a key and prints it. Only its hash is stored, so it is shown this once.
    The first key of a project creates that project.
    """,
    {},
)
LIST_KEYS = Command(
    "list",
    "show the keys, without their secrets",
    "Lists the keys with their ids, roles and last use, but not their secrets.",
    {},
)
REVOKE_KEY = Command(
    "revoke",
    "end a key and its dashboard sign-ins",
    """
    Revokes a key, and ends its dashboard sign-ins and open event streams. The
    keys, hooks and subscriptions that it made stay.
    """,
    {},
)
AUDIT = Command(
    "audit",
    "show the newest entries of the audit log",
    """
    Prints the newest entries of the audit log, which records each sign-in and
    each change for 400 days. It does not record reads.
    """,
    {},
)
LOGIN_LINK = Command(
    "login-link",
    "print a link that signs the operator in to the dashboard",
    """
    Prints a link that signs the operator in to the dashboard. The link works
    once, within an hour. The command needs the API's settings or data directory,
    including its admin key, and the API must have started at least once.
    """,
    {"0": "The link was printed.", "2": _UNREACHABLE},
)
DOCTOR = Command(
    "doctor",
    "check the set-up, and say what to fix",
    """
    Checks the set-up and says what to fix. Run it with the environment of the
    API or worker in question. It changes no row or schema, and shows no
    password. Each finding is `ok`, `skipped`, `warning` or `fault`.

    - `settings` finds a wrong value, a misspelt name, a set-up with only some
      of the three URLs, and an admin key that other APIs would lack.
    - `disk` finds a data directory that cannot be written, is full, or has no
      space for the largest upload.
    - `database` finds a server that is down or read-only, and a schema that is
      missing, older or newer.
    - `store` finds a server that is down, a missing bucket, a key that cannot
      write, and a store that is not the API's or belongs to another database.
    - `files` finds files that the database lists and the store lacks. It asks
      for up to 10,000, picked at random, and does not read them.
    - `secrets` finds a secret key that is missing or wrong.
    - `broker` finds a server that is down, and a wrong password.
    - `clock` warns if this machine's clock is 5 s from the database's. At 300 s
      that is a fault.
    - `workers` finds a pool with no live worker, which is a fault if jobs wait
      for it, and a pool whose workers differ. It also finds workers that take
      no work, run another release, have a faulty driver or TensorRT, or cannot
      confine models.
    - `gpu`, `tensorrt` and `confinement` report what a job's process finds on
      this machine: the driver's own error, whether TensorRT builds, and whether
      models are confined.
    - `plugins` reports what each plugin library registers, or why it does not
      load.
    - `self-test` reports the first fault of `modelkiln self-test`, if there is
      a GPU.

    The checks from `gpu` on load torch, and are skipped where it is not installed.
    """,
    {"0": "No check found a fault.", "1": "A check found a fault.", "2": "The call is wrong."},
)
SELF_TEST = Command(
    "self-test",
    "test that a confined job can use this machine's GPU",
    """
    Tests that a job can use this machine's GPU. It starts CUDA, copies 16 MB to
    the GPU and back, runs a kernel, and takes the GPU's lock. It does so three
    times: with no confinement, in a process that is confined as a job is, and in
    a fork of that process, as diagnosis uses. It stops at the first fault, and
    says what failed and what to do.

    It needs NVIDIA's driver, but no TensorRT, torch or CUDA toolkit. To try a
    machine before you install anything there, save the test with
    `--save self-test.pyz` and run that file with Python 3.10 or later.
    """,
    {
        "0": "Every step passed.",
        "1": "A step found a fault.",
        "2": "The call is wrong.",
        "3": "The GPU works, but this kernel cannot confine models.",
    },
)
MIGRATE = Command(
    "migrate",
    "bring the database's schema up to date",
    """
    Brings the database's schema up to this release's. It needs the store as well
    as the database. A migration is one transaction, so one that fails changes
    nothing. `serve` and `worker` also migrate as they start, one at a time if
    several start together.

    A release does not start on a newer schema, and there is no downgrade. To go
    back, restore a backup with the old release.
    """,
    {"0": "The schema is up to date.", "2": _UNREACHABLE},
)
BACKUP = Command(
    "backup",
    "copy the service into a folder",
    """
    Copies a snapshot of the database, and every file that it refers to, into a
    folder while the service runs. It needs the service's settings and the same
    release. Each file is checked against its hash.

    Another run into the same folder replaces the backup, and copies only the
    files that are new or damaged there. A run that is interrupted leaves the
    last backup intact. To keep several days, use several folders. A folder that
    holds other files or another service's backup is refused. A wiped or restored
    service counts as another one, so that a nightly run cannot replace your
    backup with an empty one.

    The folder holds `backup.json` and `blobs/`, in which the database is one
    SQLite file. Only the secrets of hooks and callbacks are encrypted. The backup
    does not include their key, your settings or `admin.key`, so keep the output
    of `modelkiln secret-key` in another place.
    """,
    {"0": "The backup is complete.", "1": "The backup failed.", "2": _UNREACHABLE},
)
RESTORE = Command(
    "restore",
    "load a backup into empty servers",
    """
    Loads a backup into the database and the store that the settings name. They
    may be of another kind than the old ones, so this also moves a service from
    one machine to PostgreSQL and S3, or back. Stop the old service first.

    It refuses a database that is in use, and a store that has another database's
    `mark-…` file. If only the database was lost, remove that file from the old
    store to use the store again. A backup of an earlier release is migrated on
    the way, and the backup's folder is only read. If the command is interrupted,
    run it again: the rows are written last, in one transaction.

    Jobs that were running are queued again, and everyone must sign in to the
    dashboard again. Whatever happened after the backup is undone, so revoke
    again the keys that were revoked since, and expect some callbacks twice. The
    restored service encrypts its secrets with a key of its own, so save the
    output of `modelkiln secret-key` again.
    """,
    {"0": "The service was restored.", "1": "The restore failed.", "2": _UNREACHABLE},
)
SECRET_KEY = Command(
    "secret-key",
    "print the key that encrypts the secrets of hooks and callbacks",
    """
    Prints the key that encrypts the secrets of hooks and callbacks in the
    database. A restore needs it, so keep a copy apart from your backups. The key
    does not change, so one copy is enough. The command needs the service's
    settings or data directory.
    """,
    {"0": "The key was printed, or the secrets were deleted.", "2": _UNREACHABLE},
)
