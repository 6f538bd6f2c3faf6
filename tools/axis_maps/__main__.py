"""The command line. `derive` writes maps and proves them, and `prove` proves existing maps."""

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
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("types", nargs="*", metavar="TYPE", help="a `model_type` of transformers")
    common.add_argument("--main", action="store_true", help="the main model types, which CI proves")
    common.add_argument(
        "--all",
        action="store_true",
        help="the main types, their components, and every causal and masked language model",
    )
    common.add_argument(
        "--class",
        dest="classes",
        action="append",
        default=[],
        metavar="MODULE:CLASS",
        help="your own model class; repeat it for more heads of the same model",
    )
    common.add_argument(
        "--corrections", type=Path, metavar="FILE", help="a TOML file of extra corrections, by model type"
    )
    common.add_argument(
        "--axtree",
        default=os.environ.get("AXTREE", "axtree"),
        help="the axtree executable (default: $AXTREE, or axtree)",
    )
    common.add_argument("--jobs", type=int, default=1, help="how many model types to process in parallel")
    common.add_argument("--verbose", action="store_true", help="print every outcome, and tracebacks")
    command_line = argparse.ArgumentParser(
        prog="python -m tools.axis_maps", description="Derives axis maps and proves them."
    )
    actions = command_line.add_subparsers(dest="action", required=True)
    derive_parser = actions.add_parser("derive", parents=[common], help="write a map for each type, and prove it")
    derive_parser.add_argument(
        "-o", "--output", dest="maps", type=Path, required=True, metavar="DIR", help="the folder to write TYPE.toml to"
    )
    prove_parser = actions.add_parser("prove", parents=[common], help="prove existing maps")
    prove_parser.add_argument(
        "--maps", type=Path, metavar="DIR", help="a folder of TYPE.toml files that override the built-in maps"
    )
    return command_line


def problems(result: list[Outcome] | Exception, recorded: record.Row | None, is_built_in: bool) -> list[str]:
    """The reasons why a model type fails, if any. `recorded` is its row in proved.tsv."""
    if isinstance(result, Exception):
        return [] if recorded and record.UNPROVED in recorded else [str(result)]
    if not is_built_in and all(outcome.verdict == REFUSED for outcome in result):
        return ["every request was refused, so nothing is proved; --verbose gives the reasons"]
    wrong = [f"`{outcome.request}` on {outcome.variant}: {outcome.detail}" for outcome in result if outcome.is_wrong]
    return wrong + (record.differences(recorded, record.row(result)) if recorded and is_built_in else [])


def main() -> int:
    options = (command_line := parser()).parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    names = list(options.types)
    if options.all:
        names += catalog.all_types()
    elif options.main:
        names += catalog.MAIN
    try:
        corrections_by_type = corrections.read(options.corrections)
        if options.classes:
            custom_type = load_class(options.classes[0]).config_class.model_type
            names.append(custom_type)
            corrections_by_type[custom_type] = dataclasses.replace(
                corrections_by_type.get(custom_type, corrections.Correction()), classes=options.classes
            )
    except (OSError, ImportError, AttributeError, TypeError, ValueError) as error:
        command_line.error(str(error))
    if not names:
        command_line.error("no model type was given; name one, or use --class, --main or --all")
    if options.jobs < 1:
        command_line.error(f"--jobs must be at least 1, but is {options.jobs}")
    if not shutil.which(options.axtree):
        command_line.error(f"cannot find the executable `{options.axtree}`; give its path with --axtree")
    is_deriving, recorded = options.action == "derive", record.read()
    if is_deriving:
        options.maps.mkdir(parents=True, exist_ok=True)

    def task(name: str) -> list[Outcome]:
        subject = Subject(name, corrections_by_type.get(name, corrections.Correction()), {*catalog.all_types()})
        if is_deriving:
            outcomes = ship(subject, derive(subject), options.axtree, options.maps)[1]
        else:
            outcomes = prove(subject, Command(options.axtree, name, options.maps))
        if subject.skipped:
            print(f"{name}: skipped variants that do not build or run: {'; '.join(subject.skipped)}", flush=True)
        return outcomes

    # A map must be finished before any map that extends or mounts it, so parents are derived first, one at a time.
    parents = [name for name in catalog.PARENTS if name in names and is_deriving]
    remaining = [name for name in dict.fromkeys(names) if name not in parents]
    rows, failed = {}, []
    for batch, jobs in [(parents, 1), (remaining, options.jobs)]:
        for name, result in workers.each(task, batch, jobs, options.verbose):
            if isinstance(result, Exception):
                rows[name] = [record.UNPROVED] * len(record.COLUMNS)
                print(f"{name}: {record.UNPROVED}")
            else:
                rows[name] = record.row(result)
                verdicts = zip(record.COLUMNS, rows[name], strict=True)
                cells = [f"{axis} {verdict}" for axis, verdict in verdicts if verdict != record.ABSENT]
                print(f"{name}: {', '.join(cells)}")
                if options.verbose:
                    for outcome in result:
                        print(f"  {outcome.variant}: {outcome.request} {outcome.verdict} {outcome.detail}")
            failures = problems(result, recorded.get(name), is_built_in=not options.maps)
            print("".join(f"  FAILED {problem}\n" for problem in failures), end="", flush=True)
            if failures:
                failed.append(name)
    if is_deriving and options.maps.resolve() == SHIPPED:
        record.write(recorded | rows)
    if len(rows) > 1:
        print(f"\n{record.summary(rows)}")
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
