"""What the Dockerfile says."""

import json
import shlex

from .programs import DEPLOY


def _stages():
    stages = []
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "FROM":
            stages.append([])
        elif instruction.isupper() and stages:
            stages[-1].append((instruction, rest))
    return stages


BUILD, _final = _stages()
IMAGE = dict(_final)
ENTRYPOINT = json.loads(IMAGE["ENTRYPOINT"])
ENVIRONMENT = dict(pair.split("=", 1) for pair in shlex.split(IMAGE["ENV"]))
