"""Determine one meaning of the mask value 255 for all clients and all commands of a run."""

from dataclasses import replace

from fedunlearn.core.config.schema import ModelSpec, TargetForm
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.notes import Notes
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.data.masks import (
    AS_FOREGROUND,
    AS_IGNORED,
    BLACK_AND_WHITE,
    CLASSES_AND_255,
    LOSSY,
    LOSSY_ADVICE,
    WITHOUT_255,
)
from fedunlearn.data.targets import get_target_form
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.tasks.registry import get_task_class

type MaskForms = dict[str, TargetForm]  # by the name of the data's owner, for error messages


def collect_mask_forms(federation: Federation, test: ClientDataset | None) -> MaskForms:
    """Return the target form of each client and of the test data, if the targets are masks."""
    task_name = federation.query_context.task.name
    if not get_task_class(task_name).has_mask_targets:
        return {}
    forms = {f"client {name}": client.targets for name, client in federation.clients.items()}
    if test is not None:
        forms["the test data"] = get_target_form(test, task_name)
    return {owner: form for owner, form in forms.items() if form}


def reject_lossy_masks(forms: MaskForms, setting: str | None) -> None:
    """Raise InputError if compression artifacts would be classes. `setting` is `data.mask_255`."""
    if setting != AS_IGNORED and (owners := _format_owners(forms, LOSSY)):
        raise InputError(
            f"The masks of {owners} have gray values along their edges, as after JPEG compression"
            f" or interpolation, and each would become a class. {LOSSY_ADVICE} If they are class"
            " numbers, set data.mask_255=ignored.",
            code="lossy-masks",
        )


def resolve_mask_255(
    spec: ModelSpec,
    forms: MaskForms,
    setting: str | None,
    notes: Notes,
    *,
    is_new_run: bool,
    has_public_metadata: bool,
) -> ModelSpec:
    """Return `spec` with `mask_255` from `setting`, or else the stored run, or else the masks."""
    if not get_task_class(spec.task.name).has_mask_targets or spec.targets is None:
        return spec
    meaning = setting or spec.mask_255 or _infer_mask_255(forms, notes, is_new_run)
    if meaning is None:  # no mask is known to contain 255
        has_many_classes = any(form.classes > 2 for form in forms.values())
        if has_public_metadata:  # the clients' classes are unknown, so the model's outputs decide
            shape = spec.targets.shape
            has_channel_per_class = shape[0] == spec.outputs and len(shape) > 2
            has_many_classes |= spec.outputs > 2 and not has_channel_per_class
        meaning = AS_IGNORED if has_many_classes else AS_FOREGROUND
    if meaning == AS_FOREGROUND and (owners := _format_owners(forms, CLASSES_AND_255, LOSSY)):
        raise InputError(
            f"The masks of {owners} have class numbers besides 255, but 255 is the foreground in"
            " this run. Correct them, or set data.mask_255=ignored if 255 marks ignored pixels at"
            " every client.",
            code="mask-255-conflict",
        )
    return replace(spec, mask_255=meaning, targets=replace(spec.targets, mask_encoding=None))


def _infer_mask_255(forms: MaskForms, notes: Notes, is_new_run: bool) -> str | None:
    """Return the meaning of 255 in the masks that contain it, or None if there are none."""
    binary_owners = _format_owners(forms, BLACK_AND_WHITE)
    if multiclass_owners := _format_owners(forms, CLASSES_AND_255, LOSSY):
        if binary_owners:
            notes.add(
                f"255 marks ignored pixels in the masks of {multiclass_owners}, so it does in those"
                f" of {binary_owners} too, which then have no foreground."
            )
        return AS_IGNORED
    if not binary_owners:
        return None
    # A run of an earlier release has already been trained with 255 as class 1.
    if is_new_run and any(form.classes > 2 for form in forms.values()):
        raise InputError(
            f"The masks of {binary_owners} have only 0 and 255, and others have several classes."
            " Set data.mask_255=foreground if 255 is class 1, or data.mask_255=ignored if it marks"
            " pixels without a label.",
            code="mask-255-ambiguous",
        )
    if _format_owners(forms, WITHOUT_255):
        notes.add(
            f"The masks of {binary_owners} have only 0 and 255, so 255 is class 1. If it marks"
            " pixels without a label, set data.mask_255=ignored."
        )
    return AS_FOREGROUND


def _format_owners(forms: MaskForms, *encodings: str) -> str:
    """Return the owners of masks with one of `encodings` as text, which is empty for none."""
    return format_list(owner for owner, form in forms.items() if form.mask_encoding in encodings)
