"""Where a proxy's CPU goes, by Linux's `perf`. The proxy must run with PYTHONPERFSUPPORT=1."""

import asyncio
import contextlib
import re
import signal
import subprocess
from collections import Counter

from rig import RUN

KERNEL, NATIVE = "The kernel", "The event loop, and C code with no known caller"
# A sample belongs to the innermost Python frame whose file one of these finds.
PARTS = {
    "aiohttp's server": r"/aiohttp/",
    "Writing the client's frames": r"/protocols/\w+/reply|/protocols/blocks|/server/(client_stream|delivery)",
    "Reading the request": r"/protocols/|/server/body",
    "Keeping typed control tokens as text": r"/control_tokens",
    "The history and the template": r"/sluicegate/model/|/generation/prompts",
    "Admission and routing": r"/sluicegate/(server|routing)/",
    "Asking the backend, and reading its frames": r"/sluicegate/backends/",
    "The parser": r"/sluicegate_handlers/",
    "The choice and its driver": r"/sluicegate/generation/",
    "Metrics and the log": r"/sluicegate/telemetry/",
}
NAMES = [KERNEL, NATIVE, *PARTS]


@contextlib.asynccontextmanager
async def sampled(pid):
    """Gives a counter, which is filled with each part's percentage at the end."""
    shares, file = Counter(), RUN / "perf.data"
    perf = subprocess.Popen([*f"perf record -q -g -e cpu-clock -F 5000 -p {pid} -o".split(), file])
    await asyncio.sleep(0.5)
    try:
        yield shares
    finally:
        perf.send_signal(signal.SIGINT)
        perf.wait()
    script = subprocess.check_output(["perf", "script", "-F", "ip,sym,dso", "-i", file], text=True)
    stacks = script.strip().split("\n\n")
    for stack in stacks:
        shares[_part_of(stack.strip().splitlines())] += 100 / len(stacks)


def _part_of(frames):
    if frames and "[kernel" in frames[0]:
        return KERNEL
    inner_first = (frame for frame in frames if " py::" in frame)
    found = (name for frame in inner_first for name, files in PARTS.items() if re.search(files, frame))
    return next(found, NATIVE)
