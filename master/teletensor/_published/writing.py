"""Publishing and unpublishing, which replace whatever a name stands for."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from teletensor._base.errors import WorkerLostError
from teletensor._core.tensor import Tensor
from teletensor._published import drafting
from teletensor._published.committing import Draft, attempts, bring_in, check_version
from teletensor._published.names import (
    NameTakenError,
    UnknownNameError,
    as_count,
    check_name,
    check_text,
)
from teletensor._published.survey import NameSurvey, await_certainty, look
from teletensor._published.workers import Workers
from teletensor_protocol import limits
from teletensor_protocol.messages import published as p

if TYPE_CHECKING:
    from teletensor._core.backing import Backing
    from teletensor._core.device import Device

_MAX_DEPTH = 32  # Of metadata.


def publish(
    devices: Sequence[Device],
    absent: Sequence[str],
    name: str,
    value: object,
    *,
    overwrite: bool,
    replicas: int,
    if_version: int | None,
    metadata: Mapping[str, object] | None,
) -> None:
    """`absent` are the workers that `connect` went on without."""
    check_name("publish", name)
    tensors, text = _by_key(value), _as_json(metadata)
    replicas = as_count("publish", "replicas", replicas)
    if_version = None if if_version is None else as_count("publish", "if_version", if_version)
    workers = Workers("publish", devices)
    drafting.check_replicas(workers, replicas)

    def fits(survey: NameSurvey) -> bool:
        current = survey.current
        if if_version is None and current and not overwrite:
            raise NameTakenError(f"publish: {name!r} exists; pass overwrite=True to replace it")
        if absent or if_version is not None:
            _require_holders(workers, survey)
        check_version(workers, name, current.version.number if current else 0, if_version)
        return if_version is None or not survey.doubtful

    if replicas > 1:
        fits(look(workers, name))  # Before any copying.
    _replace(workers, name, drafting.draft_of(workers, name, tensors, replicas, text, fits))


def unpublish(devices: Sequence[Device], absent: Sequence[str], name: str) -> None:
    check_name("unpublish", name)
    workers = Workers("unpublish", devices)

    def fits(survey: NameSurvey) -> bool:
        # What is left of a version that nobody can get must be removable too.
        left = [each for each in survey.versions if each not in survey.superseded]
        if all(each.unpublishes for each in left):
            raise UnknownNameError(f"unpublish: nothing is published as {name!r}")
        if absent:
            _require_holders(workers, survey)
        return True

    def stage(device: Device, id: bytes) -> NoReturn:
        raise AssertionError("it has no holders")

    _replace(workers, name, Draft(p.Contents((), ()), (), stage, fits))


def _replace(workers: Workers, name: str, draft: Draft) -> None:
    for _ in attempts():
        survey = look(workers, name)
        if not draft.fits(survey):
            await_certainty(workers, name)
        elif bring_in(workers, survey, draft):
            return


def _require_holders(workers: Workers, survey: NameSurvey) -> None:
    """One that is here may only have answered too early to show the version."""
    current = survey.current
    if current and not current.damage:
        away = {current.version.members[rank] for rank in current.missing} - {*survey.ids.values()}
        if away:
            raise WorkerLostError(
                f"{workers.call}: {len(away)} of the {current.version.holders} workers that have "
                f"{survey.name!r} are out of reach; connect to them all, or rebalance it "
                "without them"
            )


def _by_key(value: object) -> dict[str | None, Backing]:
    if isinstance(value, Mapping):
        if not value:
            raise ValueError("publish: the dict is empty")
        for key in value:
            check_text("publish", "a key", key)
    tensors: dict[str | None, Any] = dict(value) if isinstance(value, Mapping) else {None: value}
    for key, tensor in tensors.items():
        which = "" if key is None else f" (under {key!r})"
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"publish: expected a Tensor or a dict of them, not {type(tensor).__name__}{which}"
            )
        if tensor.is_sparse:
            raise TypeError(
                f"publish: a sparse tensor cannot be published{which}; publish a dict of its "
                "indices() and values()"
            )
    return {key: tensor._data.plain for key, tensor in tensors.items()}


def _as_json(metadata: object) -> str:
    if metadata is None:
        return ""
    if not isinstance(metadata, Mapping):
        raise TypeError(f"publish: metadata must be a dict, not {type(metadata).__name__}")
    text = json.dumps(_jsonable(metadata), ensure_ascii=False, separators=(",", ":"))
    if (size := len(text.encode())) > p.MAX_METADATA_BYTES:
        raise ValueError(
            f"publish: the metadata takes {limits.format_size(size)} as JSON, and "
            f"{limits.format_size(p.MAX_METADATA_BYTES)} is the most"
        )
    return text if metadata else ""


def _jsonable(value: object, depth: int = 0) -> object:
    """JSON itself would turn other keys into strings, and not say so."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"publish: the metadata nests more than {_MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        for key in value:
            check_text("publish", "a key of the metadata", key)
        return {key: _jsonable(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(each, depth + 1) for each in value]
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    if isinstance(value, str):
        check_text("publish", "a string in the metadata", value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        "publish: metadata holds only strings, numbers, booleans, None, lists and dicts, "
        f"not {type(value).__name__}"
    )
