"""Proving a map: for every request, the command must refuse, or warn, or keep the model's outputs.

Every checkpoint that the command writes must load and run. This module never reads the map, so a derived map and any
other map are proved in the same way.
"""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from .command import Command, Reply
from .judge import Broken, Judge
from .subject import Subject, Variant
from .tiny import role

KEPT, WARNED, REFUSED, CHANGED, BROKEN = "kept", "warned", "refused", "changed", "broken"
# How much each role grows. The MLP's step is odd, to expose sizes that must be a multiple of something. The heads' step
# is a whole group, and the new number of heads still divides the width.
GROWTH = {"vocab": 3, "position": 16, "layer": 2, "mlp": 5, "label": 2, "head": 6, "token_type": 1}
# The roles to grow in a class that only adds a task head to the main variant's layers.
TASK_HEAD_ROLES = ("vocab", "position", "layer", "label")
# If the command warns that the outputs change, only the shapes and the config remain to be proved. Zeros are enough for
# that, and are faster to generate than random values.
ZERO_FILL = ("--fill", "zeros")
ADD_TOKENS, INSERT, MOVE = "add-tokens", "insert", "move "


@dataclass(frozen=True)
class Outcome:
    """The result of one request, such as growing an axis, reordering its entries, or adding tokens."""

    request: str
    verdict: str
    detail: str
    variant: str
    # The map formula that selects this variant, if there is one.
    when: str | None

    @property
    def is_wrong(self) -> bool:
        return self.verdict in (CHANGED, BROKEN)


class Trial:
    """Makes the requests on one variant, and checks their results."""

    def __init__(self, command: Command, variant: Variant, folder: Path) -> None:
        self.command, self.variant, self.folder = command, variant, folder
        self.source, self.output = folder / "source", folder / "output"
        self.judge = Judge(variant, self.source)
        self.sizes = command.sizes(self.source)

    def outcome(self, request: str, verdict: str, detail: str = "") -> Outcome:
        is_class = self.variant.name == self.variant.model_class.__name__
        when = f"'{self.variant.name}' in architectures" if is_class else self.variant.when
        return Outcome(request, verdict, detail, self.variant.name, when)

    def resize(self, steps: dict[str, int], *flags: str) -> Reply:
        arguments = [f"--axis={axis}=+{step}" for axis, step in steps.items()]
        return self.command.write("resize", self.source, self.output, [*arguments, *flags])

    def verdict(self, reply: Reply, steps: dict[str, int]) -> tuple[str, str]:
        """The verdict on the command's latest output, and a detail. Each axis must have grown by at least its step."""
        if reply.refusal:
            return REFUSED, reply.refusal
        try:
            sizes = self.command.sizes(self.output)
            if too_small := [axis for axis, step in steps.items() if sizes[axis] < self.sizes[axis] + step]:
                return BROKEN, f"`{too_small[0]}` did not grow"
            model = self.judge.load(self.output)
            change = self.judge.change(model)
            if "position" in steps:
                self.judge.run_longer(model)
            if "vocab" in steps:
                change = change or self.judge.new_token_change(model, sizes["vocab"])
        except (Broken, ValueError) as error:
            return BROKEN, str(error)
        if reply.warnings:
            return WARNED, reply.warnings[0]
        return (CHANGED, change) if change else (KEPT, "")

    def grow_together(self, steps: dict[str, int]) -> Iterator[Outcome]:
        """Grows all the axes in one run. If that is refused or goes wrong, grows each axis separately."""
        verdict, detail = self.verdict(self.resize(steps), steps)
        if verdict in (KEPT, WARNED) or len(steps) == 1:
            yield from (self.outcome(axis, verdict, detail if len(steps) == 1 else "") for axis in steps)
            return
        separate = [outcome for axis, step in steps.items() for outcome in self.grow_together({axis: step})]
        yield from separate
        if verdict != REFUSED and not any(outcome.is_wrong for outcome in separate):
            yield self.outcome(" and ".join(steps), verdict, detail)

    def growth(self, roles: Collection[str], doubtful: set[str]) -> Iterator[Outcome]:
        """Grows every axis that has one of these roles.

        The `doubtful` axes were not kept on the main variant, so each of them first gets a separate dry run.
        """
        steps = {axis: GROWTH[role(axis)] for axis in self.sizes if role(axis) in roles}
        expected_kept = {axis: step for axis, step in steps.items() if axis not in doubtful}
        if (
            expected_kept
            and not (reply := self.resize(expected_kept)).warnings
            and self.verdict(reply, expected_kept)[0] == KEPT
        ):
            yield from (self.outcome(axis, KEPT) for axis in expected_kept)
        else:
            expected_kept = {}
        groups: dict[str, dict[str, int]] = {KEPT: {}, WARNED: {}}
        for axis in [axis for axis in steps if axis not in expected_kept]:
            reply, step = self.resize({axis: steps[axis]}, "--dry-run"), steps[axis]
            if reply.refusal and role(axis) == "mlp":
                # The config may state the MLP size as a multiple of the width, so try doubling it.
                step = self.sizes[axis]
                reply = self.resize({axis: step}, "--dry-run")
            if reply.refusal:
                yield self.outcome(axis, REFUSED, reply.refusal)
            else:
                groups[WARNED if reply.warnings else KEPT][axis] = step
        for group in groups.values():
            if group:
                yield from self.grow_together(group)

    def width(self) -> Iterator[Outcome]:
        """Widens the model by half. Doubles the width instead if the command refuses, or asks for a whole multiple."""
        for axis in (axis for axis in self.sizes if role(axis) == "embed"):
            steps = {axis: self.sizes[axis] // 2}
            reply = self.resize(steps, "--dry-run")
            if reply.refusal or any("whole multiple" in warning for warning in reply.warnings):
                steps = {axis: self.sizes[axis]}
                reply = self.resize(steps, "--dry-run")
            if not reply.refusal:
                reply = self.resize(steps, *(ZERO_FILL if reply.warnings else ()))
            yield self.outcome(axis, *self.verdict(reply, steps))

    def inserted(self) -> Iterator[Outcome]:
        """Inserts a layer after each old layer or, if that is refused, after the latest layer that allows it."""
        if count := self.sizes.get("layer"):
            for after in [f"0-{count - 1}", *map(str, reversed(range(count - 1)))]:
                reply = self.command.write("resize", self.source, self.output, [f"--insert=layer={after}"])
                if not reply.refusal:
                    yield self.outcome(INSERT, *self.verdict(reply, {"layer": 1}))
                    return

    def heads_within_groups(self) -> Iterator[Outcome]:
        """Adds one query head to each of the two KV groups. Only wrong outcomes are reported."""
        if self.sizes.get("kv_head", 0) == 2:
            yield from (outcome for outcome in self.grow_together({"head": 2}) if outcome.is_wrong)

    def tokens(self) -> Iterator[Outcome]:
        if "vocab" in self.sizes:
            reply = self.command.write(ADD_TOKENS, self.source, self.output, ["<tool>", "</tool>"])
            yield self.outcome(ADD_TOKENS, *self.verdict(reply, {"vocab": 2}))

    def moved(self, axis: str, source: Path, orders: list[list[int]], excuses: list[str]) -> Iterator[Outcome]:
        """Reorders an axis by the first of `orders` that the command accepts.

        The command warns about every move, so that general warning does not excuse a change in the outputs. Only a more
        specific warning about layers does, or one of the `excuses`.
        """
        for order in orders:
            keep = f"--keep={axis}={','.join(map(str, order))}"
            reply = self.command.write("resize", source, self.output, [keep])
            if not reply.refusal:
                named = [own for own in reply.warnings if role(axis) == "layer" and "dropping or moving" not in own]
                reasons = [*named, *excuses]
                yield self.outcome(MOVE + axis, *self.verdict(Reply(None, reasons), {}))
                return
        yield self.outcome(MOVE + axis, REFUSED, reply.refusal or "")

    def experts(self) -> Iterator[Outcome]:
        """Checks that a model with more experts loads, and that reversing the experts keeps the outputs."""
        for axis in (axis for axis in self.sizes if role(axis) == "expert"):
            yield from self.grow_together({axis: 2})
            yield from self.moved(axis, self.source, [list(reversed(range(self.sizes[axis])))], [])

    def layers_moved(self, kept: set[str]) -> Iterator[Outcome]:
        """Adds a silent layer and moves it to the front, which keeps the outputs only if each old layer keeps its kind.

        Then drops the last layer, after which the model must still load. `kept` names the axes whose growth kept the
        outputs.
        """
        for axis in (axis for axis in self.sizes if role(axis) == "layer" and axis != "decoder_layer"):
            grown, count = self.folder / "grown", self.sizes[axis]
            if self.command.write("resize", self.source, grown, [f"--axis={axis}=+1"]).refusal:
                continue
            old, new = (load_file(folder / "model.safetensors") for folder in (self.source, grown))
            is_intact = all(value.shape != new[name].shape or value.equal(new[name]) for name, value in old.items())
            orders = [[*range(place), count, *range(place, count)] for place in range(count)]
            excuses = []
            if not is_intact:
                excuses.append("the layers end in a norm")
            if axis not in kept:
                excuses.append("the new layer is not silent")
            yield from self.moved(axis, grown, orders, excuses)
            if not self.variant.is_from_correction:
                yield from self.moved(axis, self.source, [list(range(count - 1))], ["a layer is dropped"])


def prove(subject: Subject, command: Command, stop_early: bool = False) -> list[Outcome]:
    """Makes the requests on every variant. With `stop_early`, stops after the main variant if it has a wrong result."""
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory() as scratch:
        for variant in [*subject.variants, *filter(None, [subject.sparse])]:
            folder = Path(scratch) / "trial"
            shutil.rmtree(folder, ignore_errors=True)
            try:
                trial = Trial(command, variant, folder)
            except ValueError as error:
                outcomes.append(Outcome("inspect", BROKEN, str(error), variant.name, variant.when))
                continue
            doubtful = {
                outcome.request
                for outcome in outcomes
                if outcome.variant == subject.main.name and outcome.verdict != KEPT
            }
            # A class that only puts a different head on the same layers proves nothing new about their insides.
            grown = list(trial.growth(TASK_HEAD_ROLES if subject.only_adds_head(variant) else GROWTH, doubtful))
            outcomes += [*grown, *trial.width()]
            if variant is subject.main:
                outcomes += [*trial.tokens(), *trial.heads_within_groups(), *trial.experts()]
            if variant is subject.main or variant.is_sparse or variant.is_from_correction:
                if not variant.is_sparse:
                    outcomes += trial.inserted()
                outcomes += trial.layers_moved({outcome.request for outcome in grown if outcome.verdict == KEPT})
            if stop_early and variant is subject.main and any(outcome.is_wrong for outcome in outcomes):
                break
    return outcomes
