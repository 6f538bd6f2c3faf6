"""Withdrawing the claims of a map that its proof contradicted."""

from .document import Table, merge, variant_of
from .prove import BROKEN, GROWTH, MOVE, Outcome
from .subject import Subject
from .tiny import role

CHANGES = "no fill was found that keeps the outputs"
BREAKS = "the model did not load or run after this map resized it"


def demote(document: Table, subject: Subject, outcomes: list[Outcome]) -> bool:
    """Adds a warning to each axis that changed the outputs, and marks as `fixed` each axis that broke the model.

    If a request fails only with a certain switch or class, the change goes into a variant with that condition. Returns
    whether the map changed.
    """

    def is_general(outcome: Outcome) -> bool:
        """Whether the outcome applies to the model type as a whole, and not just under one condition."""
        return not outcome.when or outcome.variant == subject.main.name

    before = repr(document)
    wrong = [outcome for outcome in outcomes if outcome.is_wrong]
    for outcome in wrong:
        qualifier, _, axis = outcome.request.removeprefix(MOVE).rpartition(".")
        components = document.get("components", {})
        main_part = next(
            (component for component in components.values() if component.get("main") and axis != "label"), document
        )
        part = components[qualifier] if qualifier else main_part
        is_resizable = role(axis) in (*GROWTH, "embed", "expert")
        is_joint_request = " " in axis
        if not is_resizable or is_joint_request or not ("model_type" in part or axis in part["axes"]):
            continue
        if not outcome.request.startswith(MOVE):
            fields = {"fixed": BREAKS} if outcome.verdict == BROKEN else {"warning": CHANGES}
            change: Table = {"axes": {axis: fields | {"keeps_outputs": False}}}
        elif axis == "expert":
            change = {"axes": {axis: {"fixed": "something besides the router goes by the experts' numbers"}}}
        elif outcome.verdict == BROKEN:
            first_layer = {"per": axis, "value": "i == 0", "refuse": "the first layer has other tensors than the rest"}
            change = {"invariants": {"first": first_layer}}
        else:
            layer_number = {"per": axis, "value": "i", "warn": "what a layer computes depends on its number"}
            change = {"invariants": {"number": layer_number}}
        if components or any(is_general(failure) for failure in wrong if failure.request == outcome.request):
            merge(part, change)
            continue
        variant = variant_of(part, outcome.when or "")
        for key, entries in change.items():
            for name, entry in entries.items():
                variant.setdefault(key, {}).setdefault(name, {}).update(entry)
    return repr(document) != before
