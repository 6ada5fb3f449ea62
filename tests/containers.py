"""Reads the Dockerfile and the compose file, so that their commands can run with no engine."""

import json
import os
import re
import subprocess
from dataclasses import dataclass, field

from tests.running import ROOT

SECRETS = {
    "MODELKILN_ADMIN_KEY": "admin0key",
    "POSTGRES_PASSWORD": "postgres0password",
    "REDIS_PASSWORD": "redis0password",
    "STORAGE_SECRET": "storage0secret",
}


@dataclass
class Stage:
    """With the instructions of the stages that it is built on."""

    steps: list = field(default_factory=list)

    def all(self, word):
        return [rest for instruction, rest in self.steps if instruction == word]

    def last(self, word):
        """The JSON array of an instruction."""
        text = self.all(word)[-1]
        return json.loads(text[text.index('["') :])

    @property
    def environment(self):
        pairs = (pair.split("=", 1) for line in self.all("ENV") for pair in line.split())
        return {name: value for name, value in pairs if name != "PATH"}


def stages():
    text = re.sub(r"(?m)^#.*\n", "", (ROOT / "Dockerfile").read_text()).replace("\\\n", "")
    found = {}
    for line in filter(None, text.splitlines()):
        word, rest = line.split(maxsplit=1)
        if word == "FROM":
            parent, _, name = rest.split()
            found[name] = stage = Stage(list(found.get(parent, Stage()).steps))
        else:
            stage.steps.append((word, rest))
    return found


def compose(program, *flags, **variables):
    """`docker compose config`, with only the example's variables and those given."""
    command = [program, "--env-file", ".env.example", *flags, "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def services(program, *flags, **variables):
    done = compose(program, *flags, **SECRETS | variables)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def process_of(service):
    """The command and the environment that one of our own services would start with."""
    image = stages()[service["build"]["target"]]
    command = image.last("ENTRYPOINT") + (service.get("command") or image.last("CMD"))
    return command, image.environment | service["environment"]
