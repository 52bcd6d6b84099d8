"""Parsing the command line, running it, and turning errors into exit statuses."""

import argparse
import sys
from pathlib import Path
from typing import NoReturn

import hydra
from rich.console import Console

from pipeline.cli.command import Command, Invocation
from pipeline.cli.composer import CONFIG_MODULE, Composer
from pipeline.errors import UsageError
from pipeline.files import is_disk_full
from pipeline.settings import AS_A_MODULE

USAGE_ERROR = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Options are KEY=VALUE; --help lists them.")


def _run(arguments: list[str], program: tuple[str, ...], errors: Console) -> int:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd", type=Path)
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    given = parser.parse_intermixed_args(arguments)
    config_dir = given.config_dir and given.config_dir.absolute()
    if config_dir and not config_dir.is_dir():
        raise UsageError(f"--config-dir {config_dir} is not a folder.")

    shown = [f"--{flag}" for flag in ("help", "resolve") if getattr(given, flag)]
    shown += [f"--{f}={value}" for f in ("cfg", "package", "info") if (value := getattr(given, f))]
    if not (given.help or given.cfg or given.info):
        invocation = Invocation(given.overrides, given.multirun, config_dir, program)
        return Command(invocation, Console(), errors).run()

    composer = Composer(config_dir)
    first_job = composer.expand(given.overrides, given.multirun)[0]
    sys.argv[1:] = [*composer.fixed, *first_job, *shown]
    hydra.main(f"pkg://{CONFIG_MODULE}", "config", version_base="1.3")(lambda config: None)()
    return 0


def run(program: tuple[str, ...] | None) -> int:
    try:
        return _run(sys.argv[1:], program or AS_A_MODULE, Console(stderr=True))
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
    except OSError as error:
        fix = " Free some disk space, then repeat the command with the same out=."
        print(f"Error: {error}.{fix if is_disk_full(error) else ''}", file=sys.stderr)
    except MemoryError:
        print("Error: the machine ran out of memory.", file=sys.stderr)
    return USAGE_ERROR
