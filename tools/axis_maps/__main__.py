"""The command line: `derive` writes maps and proves them, and `prove` proves maps that exist."""

import argparse
import dataclasses
import os
import shutil
import sys
import warnings
from pathlib import Path

import torch
import transformers

from . import catalog, corrections, record, workers
from .command import Command
from .derive import derive
from .document import SHIPPED
from .prove import REFUSED, Outcome, prove
from .ship import ship
from .subject import Subject, load_class


def parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("types", nargs="*", metavar="TYPE", help="a `model_type` of transformers")
    shared.add_argument("--main", action="store_true", help="the architectures that CI proves")
    shared.add_argument("--all", action="store_true", help="those, and every causal and masked language model")
    shared.add_argument(
        "--class",
        dest="classes",
        action="append",
        default=[],
        metavar="MODULE:CLASS",
        help="your own model class; repeat it for more heads of the same model",
    )
    shared.add_argument("--corrections", type=Path, metavar="FILE", help="more corrections, by model type")
    shared.add_argument(
        "--axtree", default=os.environ.get("AXTREE", "axtree"), help="the command; by default $AXTREE or axtree"
    )
    shared.add_argument("--jobs", type=int, default=1, help="how many types to work on at once")
    shared.add_argument("--verbose", action="store_true", help="print every outcome, and tracebacks")
    top = argparse.ArgumentParser(prog="python -m tools.axis_maps", description="Derives axis maps and proves them.")
    actions = top.add_subparsers(dest="action", required=True)
    deriving = actions.add_parser("derive", parents=[shared], help="write a map for each type, and prove it")
    deriving.add_argument(
        "-o", "--output", dest="maps", type=Path, required=True, metavar="DIR", help="where TYPE.toml goes"
    )
    proving = actions.add_parser("prove", parents=[shared], help="prove maps that exist")
    proving.add_argument("--maps", type=Path, metavar="DIR", help="a folder whose TYPE.toml wins over the built-in map")
    return top


def problems(result: list[Outcome] | Exception, recorded: record.Row | None, is_built_in: bool) -> list[str]:
    if isinstance(result, Exception):
        return [] if recorded and record.UNPROVED in recorded else [str(result)]
    if not is_built_in and all(own.verdict == REFUSED for own in result):
        return ["every request was refused, so nothing is proved; --verbose gives the reasons"]
    wrong = [f"`{own.request}` on {own.variant}: {own.detail}" for own in result if own.is_wrong]
    return wrong + (record.differences(recorded, record.row(result)) if recorded and is_built_in else [])


def main() -> int:
    options = (command_line := parser()).parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    names = [*options.types, *(catalog.all_types() if options.all else catalog.MAIN if options.main else [])]
    try:
        known = corrections.read(options.corrections)
        if options.classes:
            names.append(own := load_class(options.classes[0]).config_class.model_type)
            known[own] = dataclasses.replace(known.get(own, corrections.Correction()), classes=options.classes)
    except (OSError, ImportError, AttributeError, TypeError, ValueError) as error:
        command_line.error(str(error))
    if not names or options.jobs < 1:
        command_line.error("name a model type, or give --class, --main or --all, with at least one job")
    if not shutil.which(options.axtree):
        command_line.error(f"there is no command `{options.axtree}`; give its path with --axtree")
    is_deriving, recorded = options.action == "derive", record.read()
    if is_deriving:
        options.maps.mkdir(parents=True, exist_ok=True)

    def task(name: str) -> list[Outcome]:
        subject = Subject(name, known.get(name, corrections.Correction()), {*catalog.all_types()})
        if is_deriving:
            outcomes = ship(subject, derive(subject), options.axtree, options.maps)[1]
        else:
            outcomes = prove(subject, Command(options.axtree, name, options.maps))
        if subject.skipped:
            print(f"{name}: skipped variants that do not build or run: {'; '.join(subject.skipped)}", flush=True)
        return outcomes

    # A map must be finished before one that extends or mounts it is begun.
    first = [name for name in catalog.PARENTS if name in names and is_deriving]
    rows, failed = {}, []
    for batch, jobs in [(first, 1), ([name for name in dict.fromkeys(names) if name not in first], options.jobs)]:
        for name, result in workers.each(task, batch, jobs, options.verbose):
            if isinstance(result, Exception):
                rows[name] = [record.UNPROVED] * len(record.COLUMNS)
                print(f"{name}: {record.UNPROVED}")
            else:
                rows[name] = record.row(result)
                verdicts = zip(record.COLUMNS, rows[name], strict=True)
                print(f"{name}: {', '.join(f'{axis} {own}' for axis, own in verdicts if own != record.ABSENT)}")
                for own in result if options.verbose else ():
                    print(f"  {own.variant}: {own.request} {own.verdict} {own.detail}")
            found = problems(result, recorded.get(name), is_built_in=not options.maps)
            print("".join(f"  FAILED {problem}\n" for problem in found), end="", flush=True)
            failed += [name] if found else []
    if is_deriving and options.maps.resolve() == SHIPPED:
        record.write(recorded | rows)
    if len(rows) > 1:
        print(f"\n{record.summary(rows)}")
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
