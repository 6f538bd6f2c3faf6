"""Taking back from a map what its proof did not bear out."""

from .document import Table, merge, variant_of
from .prove import BROKEN, GROWTH, MOVE, Outcome
from .subject import Subject
from .tiny import role

CHANGES = "no fill was found that keeps the outputs"
BREAKS = "the model did not load or run after this map resized it"


def demote(document: Table, subject: Subject, outcomes: list[Outcome]) -> bool:
    """Makes the map warn of each axis that changed the outputs, and refuse each that broke the model.

    Where only a switch is to blame, that holds only with the switch. Gives whether the map changed.
    """

    def is_general(outcome: Outcome) -> bool:
        return not outcome.when or outcome.variant == subject.main.name

    before = repr(document)
    wrong = [outcome for outcome in outcomes if outcome.is_wrong]
    for outcome in wrong:
        qualifier, _, axis = outcome.request.removeprefix(MOVE).rpartition(".")
        components = document.get("components", {})
        main = next((own for own in components.values() if own.get("main") and axis != "label"), document)
        part = components[qualifier] if qualifier else main
        if (
            role(axis) not in (*GROWTH, "embed", "expert")
            or " " in axis
            or not ("model_type" in part or axis in part["axes"])
        ):
            continue
        if not outcome.request.startswith(MOVE):
            fields = {"fixed": BREAKS} if outcome.verdict == BROKEN else {"warning": CHANGES}
            change: Table = {"axes": {axis: fields | {"keeps_outputs": False}}}
        elif axis == "expert":
            change = {"axes": {axis: {"fixed": "something besides the router goes by the experts' numbers"}}}
        elif outcome.verdict == BROKEN:
            first = {"per": axis, "value": "i == 0", "refuse": "the first layer has other tensors than the rest"}
            change = {"invariants": {"first": first}}
        else:
            number = {"per": axis, "value": "i", "warn": "what a layer computes depends on its number"}
            change = {"invariants": {"number": number}}
        if components or any(is_general(own) for own in wrong if own.request == outcome.request):
            merge(part, change)
            continue
        variant = variant_of(part, outcome.when or "")
        for key, entries in change.items():
            for name, entry in entries.items():
                variant.setdefault(key, {}).setdefault(name, {}).update(entry)
    return repr(document) != before
