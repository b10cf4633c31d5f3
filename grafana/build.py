"""Writes dashboards/*.json with Grafana's Foundation SDK. Run it after a change: python grafana/build.py"""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from holds import holds
from overview import overview

FOLDER = Path(__file__).parent / "dashboards"


def files() -> dict[str, str]:
    boards = (holds().build(), overview().build())
    return {f"{one.uid}.json": json.dumps(one, cls=JSONEncoder, indent=2) + "\n" for one in boards}


if __name__ == "__main__":
    for file, text in files().items():
        (FOLDER / file).write_text(text)
