"""PostgreSQL, Redis, an S3 server and two proxies on loopback, for tests and benchmarks."""

import itertools
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
import psutil
import psycopg
import redis
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.running import eventually

PASSWORD = "s3cret-for-tests"
BUCKET = "kiln"
# Debian keeps PostgreSQL's programs off the PATH, and `.ci/run` puts conda-forge's in the venv.
_PLACES = [*Path("/usr/lib/postgresql").glob("*/bin"), Path(sys.prefix, "tools/bin"), "/usr/sbin"]
_CONDA = "micromamba create -p .venv/tools -c conda-forge seaweedfs docker-compose"
INSTALL = {
    "initdb": "apt-get install postgresql",
    "psql": "apt-get install postgresql",
    "redis-server": "apt-get install redis-server",
    "nginx": "apt-get install nginx-light",
    "tinyproxy": "apt-get install tinyproxy-bin",
    "weed": _CONDA,
    "docker-compose": _CONDA,
}
_ports = itertools.count(os.getpid() * 100)


def program(name):
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, _PLACES)]))


def free_port():
    """Below the ports that the kernel hands out, so it is still free when its server restarts."""
    while True:
        port = 10_000 + next(_ports) % 20_000
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Server:
    stop_signal, user = signal.SIGTERM, None

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="modelkiln-server-"))
        self.port, self.process, self.environment = free_port(), None, {}

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self, wait=True):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                list(map(str, self.command)),
                cwd=self.folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self.folder), **self.environment},
                stdout=log,
                stderr=log,
                user=self.user,
            )
        return self.wait() if wait else self

    def wait(self):
        def is_up():
            assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
            return self.answers()

        eventually(is_up)
        return self

    @contextmanager
    def stopped(self, how=None):
        self.stop(how)
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """Its ports stay open, and nothing answers."""
        (parent := psutil.Process(self.process.pid)).suspend()
        processes = [parent, *parent.children()]
        try:
            _signal(processes, signal.SIGSTOP)
            yield
        finally:
            _signal(processes, signal.SIGCONT)

    def stop(self, how=None):
        if self.process and self.process.poll() is None:
            children = psutil.Process(self.process.pid).children()
            self.process.send_signal(how or self.stop_signal)
            self.process.wait(120)
            _signal(children, signal.SIGKILL)


class Postgres(Server):
    stop_signal = signal.SIGINT  # the one that does not wait for its clients
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root

    def __init__(self):
        super().__init__()
        (self.folder / "password").write_text(PASSWORD)
        if self.user:
            shutil.chown(self.folder, self.user)
        flags = "-D data -U kiln -A scram-sha-256 --pwfile password -E UTF8 --locale C.UTF-8 -N"
        options = {"cwd": self.folder, "user": self.user, "capture_output": True}
        subprocess.run([program("initdb"), *flags.split()], check=True, **options)
        flags = f"-D data -h 127.0.0.1 -p {self.port} -k {self.folder} -N 200"
        self.command = [program("postgres"), *flags.split()]

    def url(self, database="postgres"):
        return f"postgresql://kiln:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def run(self, statement, url=None):
        with psycopg.connect(url or self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def answers(self):
        with suppress(psycopg.OperationalError):
            return self.run("SELECT 1")

    def connections(self, url):
        """How many our processes hold to the database of this URL."""
        name = url.rpartition("/")[2]
        ours = f"datname = '{name}' AND application_name = 'modelkiln'"
        return self.run(f"SELECT count(*) FROM pg_stat_activity WHERE {ours}")[0][0]

    def fresh(self):
        self.run(f"CREATE DATABASE {(name := f'kiln_{secrets.token_hex(4)}')}")
        return self.url(name)


class Redis(Server):
    def __init__(self):
        super().__init__()
        flags = f"--bind 127.0.0.1 --port {self.port} --requirepass {PASSWORD} --databases 1000"
        self.command = [program("redis-server"), *flags.split(), "--save", ""]
        self.client = redis.Redis("127.0.0.1", self.port, password=PASSWORD, retry=None)
        self._numbers = itertools.count()

    def answers(self):
        with suppress(redis.RedisError):
            return self.client.ping()

    def fresh(self):
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}/{next(self._numbers)}"


class Seaweed(Server):
    def __init__(self):
        super().__init__()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = {"AWS_ACCESS_KEY_ID": "kiln", "AWS_SECRET_ACCESS_KEY": PASSWORD}
        own = ("master.port", "volume.port", "filer.port")
        ports = [f"-{name}={free_port()}" for name in (*own, *(f"{n}.grpc" for n in own))]
        self._master = ".".join(ports[i].partition("=")[2] for i in (0, 3))
        self.command = [
            *(program("weed"), "server", "-s3", f"-dir={self.folder}", *ports),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *(f"-s3.port={self.port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"),
            *(f"-filer.localSocket={self.folder}/f", f"-s3.localSocket={self.folder}/s"),
            *("-master.volumeSizeLimitMB=1024", "-volume.max=100", "-volume.preStopSeconds=0"),
            "-volume.minFreeSpace=100MiB",
        ]
        self.client = boto3.Session("kiln", PASSWORD, region_name="us-east-1").client(
            "s3",
            endpoint_url=self.endpoint,
            config=Config(retries={"total_max_attempts": 1}, read_timeout=10, proxies={}),
        )

    def answers(self):
        with suppress(BotoCoreError, ClientError):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=BUCKET)
            for key in ("up", "still-up"):  # it may take one write, and then stall for 15 s
                self.client.put_object(Bucket=BUCKET, Key=key, Body=bytes(100_000))
            return True

    def shell(self, line):
        """One command of SeaweedFS's own shell."""
        command = [program("weed"), "shell", f"-master=127.0.0.1:{self._master}"]
        options = {"cwd": self.folder, "text": True, "capture_output": True, "timeout": 120}
        subprocess.run(command, input=line, check=True, **options)

    def fresh(self):
        return f"s3://kiln:{PASSWORD}@{BUCKET}/{secrets.token_hex(4)}?endpoint={self.endpoint}"


class _Listening(Server):
    def answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


class Nginx(_Listening):
    def start(self, server, http="", tls=None):
        """Takes the directives of its one server, and a `trustme` certificate."""
        listen = f"listen 127.0.0.1:{self.port}{' ssl' if tls else ''};"
        if tls:
            tls.private_key_and_cert_chain_pem.write_to_path(self.folder / "tls.pem")
            listen += "ssl_certificate tls.pem; ssl_certificate_key tls.pem;"
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (self.folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid pid; events {}\n"
            f"http {{ access_log access.log; {''.join(f'{k}_temp_path {k};' for k in kinds)}\n"
            f"{http}\nserver {{ {listen}\n{server} }} }}"
        )
        self.command = [program("nginx"), "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]
        return super().start()

    def __enter__(self):
        return self


class Tinyproxy(_Listening):
    """A forward proxy that asks for a password."""

    def __init__(self):
        super().__init__()
        lines = [f"Port {self.port}", "Listen 127.0.0.1", f"BasicAuth kiln {PASSWORD}"]
        (self.folder / "conf").write_text("\n".join([*lines, "LogLevel Connect", ""]))
        self.command = ["stdbuf", "-oL", program("tinyproxy"), "-d", "-c", "conf"]
        self.url = f"http://kiln:{PASSWORD}@127.0.0.1:{self.port}"

    def requests(self):
        """The method and the target of each so far."""
        return re.findall(r"Request \(.*\): (\S+ \S+)", (self.folder / "log").read_text())


class Servers:
    """All three. The store takes longest to start, so it is waited for last."""

    def __enter__(self):
        with ExitStack() as stack:
            self.store = Seaweed()
            stack.push(self.store).start(wait=False)
            self.database = stack.enter_context(Postgres())
            self.broker = stack.enter_context(Redis())
            self.store.wait()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def fresh(self):
        """The settings of a new, empty service."""
        kinds = {"database": self.database, "broker": self.broker, "storage": self.store}
        return {f"{name}_url": server.fresh() for name, server in kinds.items()}


class Relay:
    """A way to a server on loopback that can be cut, for one that takes long to restart."""

    def __init__(self, to_port):
        self.port, self._to_port, self._open = free_port(), to_port, []

    def __enter__(self):
        self._open = [listener := socket.create_server(("127.0.0.1", self.port))]
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for end in self._open:
            with end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def cut(self):
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", self._to_port))
                self._open += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=_pass_on, args=pair, daemon=True).start()


def _pass_on(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
