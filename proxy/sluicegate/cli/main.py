"""The `sluicegate` program."""

import argparse
import asyncio
import os
import signal
import sys
from collections.abc import Coroutine, Iterable, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn, get_origin

from sluicegate.core.errors import ApiError, SetupError
from sluicegate.core.settings import Settings
from sluicegate.telemetry import logs
from sluicegate_handlers import FamilyError
from sluicegate_handlers.pattern_time import PatternTimeout

lazy from .demo.command import demo
lazy from .inspect import inspect
lazy from .parse import parse
lazy from .render import render
lazy from .replay import replay_file
lazy from .serve import serve

# Keys would show in the list of processes, and tables are no fit for a flag.
_NOT_FLAGS = ("api_key", "backend_api_key", "models", "effort_budgets", "chat_template_kwargs", "sampling")
_ABOUT_A_MODEL = (
    *("backend", "backend_kind", "backend_api_key_file", "backend_ca_file", "config", "tokenizer"),
    *("chat_template", "family", "family_path", "response_template", "thinking"),
)


class _Arguments(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")

    def add_settings(self, names: Iterable[str]) -> None:
        for name in names:
            field = Settings.model_fields[name]
            options: dict[str, Any] = {"help": field.description, "metavar": name.rpartition("_")[2].upper()}
            if field.default not in (None, False, []):
                default = ", ".join(field.default) if isinstance(field.default, list) else field.default
                options["help"] += f" (default: {default})"
            if get_origin(field.annotation) is list:
                options["action"] = "append"
            elif field.annotation in (bool, bool | None):
                options |= {"nargs": "?", "const": True, "metavar": "BOOL"}
            self.add_argument("--" + name.replace("_", "-"), default=argparse.SUPPRESS, **options)


def _arguments() -> argparse.ArgumentParser:
    parser = _Arguments(prog="sluicegate", description="Structured chat from any raw-completion backend.")
    parser.add_argument("--version", action="version", version=f"sluicegate {version('sluicegate')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, settings: Iterable[str]) -> argparse.ArgumentParser:
        epilog = "Settings can also be SLUICEGATE_* variables, or keys of the --config file."
        added = commands.add_parser(
            name, help=purpose, description=purpose, epilog=epilog, allow_abbrev=False
        )
        added.add_settings(settings)
        return added

    command("serve", "run the proxy", (name for name in Settings.model_fields if name not in _NOT_FLAGS))
    inspect = command(
        "inspect", "show what is discovered of a backend or a template, and why", _ABOUT_A_MODEL
    )
    demo = command("demo", "run the proxy in front of recorded streams", ["port"])
    demo.add_argument("--once", action="store_true", help="exit after the showing")
    parse = command("parse", "turn a raw reply into a message", _ABOUT_A_MODEL)
    parse.add_argument("file", nargs="?", type=Path, help="the reply (default: standard input)")
    parse.add_argument(
        "--tools", type=Path, help="JSON file of the request's tools (default: any name, no types)"
    )
    parse.add_argument("--opening", help="the start of the turn that the prompt holds, such as '<think>'")
    parse.add_argument("--cut", action="store_true", help="the token limit ended the reply")
    parse.add_argument("--events", action="store_true", help="print the events, not the message")
    render = command(
        "render", "print the prompt for a request, with real control tokens marked", _ABOUT_A_MODEL
    )
    render.add_argument("file", nargs="?", type=Path, help="a request or a capture (default: standard input)")
    render.add_argument(
        "--api",
        choices=("chat", "messages", "responses"),
        help="its protocol (default: told from its fields)",
    )
    render.add_argument("--plain", action="store_true", help="leave control tokens unmarked")
    for about_a_model in (inspect, parse, render):
        about_a_model.add_argument("--model", metavar="NAME", help="which of the backend's models")
    replay = command(
        "replay",
        "run a capture again, and say if the result differs",
        ["family", "family_path", "response_template"],
    )
    replay.add_argument("file", type=Path, help="the capture")
    return parser


def _command(options: argparse.Namespace) -> Coroutine[Any, Any, int | None]:
    flags = {name: value for name, value in vars(options).items() if name in Settings.model_fields}
    if options.command == "demo":
        logs.configure("error")
        return demo(flags.get("port"), options.once)
    settings = Settings.load(**flags)
    logs.configure(settings.log_level if options.command == "serve" else "error")
    if options.command == "inspect":
        return inspect(settings, options.model)
    if options.command == "parse":
        return parse(settings, options)
    if options.command == "render":
        return render(settings, options)
    if options.command == "replay":
        return replay_file(settings, options.file)
    if hasattr(signal, "SIGHUP"):  # it means "reload", and must not end a proxy that is still starting
        signal.signal(signal.SIGHUP, lambda *_: None)
    _import_lazily("aiohttp.web:Application", "aiohttp.web:AppRunner", "prometheus_client:generate_latest")
    return serve(settings)


def _import_lazily(*names: str) -> None:
    """What these libraries import waits until it is used. The parts that never are would take 8 MB."""
    mode = sys.get_lazy_imports()
    sys.set_lazy_imports("all")
    for name in names:
        resolve_name(name)
    sys.set_lazy_imports(mode)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _arguments().parse_args(arguments)
    new_loop = __import__("uvloop").new_event_loop if find_spec("uvloop") else None
    try:
        with asyncio.Runner(loop_factory=new_loop) as runner:
            status = runner.run(_command(options))
        sys.stdout.flush()
        return status or 0
    except (SetupError, FamilyError, ApiError, PatternTimeout) as error:
        print(f"sluicegate: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; without this, Python would fail again as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
