"""`Repository.push`.

A polling Triton loads a model again when the newest time in its folder has risen. It then reads the config, and loads
the version folders that the config selects, whole or not. So the config is the switch: a push first holds it to the
versions that are served, then sends the files, and writes the new config last.
"""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..._helpers import files
from ..._helpers.display import Progress
from ..._helpers.files import StrPath
from ...config.fields import owner
from ...config.handed_over import Push
from ...errors import ExistsError, FileError
from ..package import contents
from ..package.contents import CONFIG, StoredModel
from . import stores
from .planning import Plan, version_of
from .stores import Report, Store


def push(repository: Path, url: StrPath, overwrite: bool, progress: bool | None, storage: Mapping[str, object]) -> Push:
    with stores.opened(url, storage) as store:
        if isinstance(store, stores.Folder):
            _check_apart(repository, store.root)
        with files.os_errors("read", repository):
            models = contents.read(repository)
        plans = _plans(models, store)
        _check(plans, store, overwrite)
        work = [plan for plan in plans if plan.has_work]
        total = sum(contents.size(content) for plan in work for content in plan.changes.values())
        with Progress("push", round(total / 1e6, 1), "MB", progress) as bar:
            done = 0

            def report(count: int) -> None:
                nonlocal done
                done = min(done + count, total)
                bar.update(round(done / 1e6, 1))

            _carry_out(work, store, report)
    sent = [f"{plan.model.name}/{name}" for plan in work for name in (*plan.changes, CONFIG)]
    replaced = [f"{plan.model.name}/{name}" for plan in work for name in plan.differing]
    replaced += [f"{plan.model.name}/{CONFIG}" for plan in work if plan.replaces_config]
    total += sum(len(plan.config) for plan in work)
    versions = {plan.model.name: plan.versions for plan in plans}
    return Push(store.url, sent, replaced, total, versions, list(_warnings(plans)))


def _check_apart(repository: Path, folder: Path) -> None:
    if folder.resolve().is_relative_to(repository.resolve()) or repository.resolve().is_relative_to(folder.resolve()):
        raise FileError(f"{folder} overlaps the repository {repository}. Push to a folder beside it.")


def _plans(models: Sequence[StoredModel], store: Store) -> list[Plan]:
    """A plan for each model, with steps before their ensembles."""
    by_name = {model.name: model for model in models}
    steps = {model.name: [step.model_name for step in model.proto.ensemble_scheduling.step] for model in models}
    plans: dict[str, Plan] = {}
    ensemble_of: dict[str, Plan] = {}
    for name in reversed(list(graphlib.TopologicalSorter(steps).static_order())):
        # A server loads steps one by one, so an ensemble that calls "the latest" would mix old ones with new ones.
        own_steps = {
            step.model_name: by_name[step.model_name].served[-1] if step.model_version == -1 else step.model_version
            for step in by_name[name].proto.ensemble_scheduling.step
            if owner(by_name[step.model_name].proto) == name
        }
        plans[name] = Plan(by_name[name], store, own_steps, ensemble_of.get(name))
        ensemble_of |= dict.fromkeys(own_steps, plans[name])
    return list(reversed(plans.values()))


def _check(plans: Sequence[Plan], store: Store, overwrite: bool) -> None:
    reasons = [hazard for plan in plans for hazard in plan.hazards()]
    if not reasons and not overwrite:
        reasons = [conflict for plan in plans for conflict in plan.conflicts()]
        if reasons:
            reasons.append("To replace what is there, pass overwrite=True (--overwrite).")
    if reasons:
        raise ExistsError("\n  ".join([f"nothing was pushed to {store.url}:", *reasons]))


def _carry_out(plans: Sequence[Plan], store: Store, report: Report) -> None:
    in_one_step = [plan for plan in plans if store.renames and plan.is_new and not plan.stored.text]
    for plan in plans:
        if plan not in in_one_step:
            _send_versions(plan, store, report)
    for plan in plans:  # the versions share these, so they change as late as they can
        if plan not in in_one_step:
            for name, content in plan.changes_in(None).items():
                store.put(f"{plan.model.name}/{name}", content, report)
    if plans:
        store.let_the_clock_tick()
    for plan in plans:
        if plan in in_one_step:
            store.add_folder(plan.model.name, {**plan.changes, CONFIG: plan.config}, report)
        else:  # even if it is the same: its time tells the server that the folder has changed
            store.put(f"{plan.model.name}/{CONFIG}", plan.config, report)


def _send_versions(plan: Plan, store: Store, report: Report) -> None:
    name = plan.model.name
    versions = sorted({version for version in map(version_of, plan.changes) if version is not None})
    config_fits = plan.config == plan.stored.text and not plan.changes_in(None)
    if versions and not (store.renames and config_fits) and plan.held_config() != plan.stored.text:
        store.put(f"{name}/{CONFIG}", plan.held_config(), report)
    for version in versions:
        found = {path.partition("/")[2]: content for path, content in plan.changes_in(version).items()}
        store.add_folder(f"{name}/{version}", found, report)


def _warnings(plans: Sequence[Plan]) -> Iterator[str]:
    moved = {plan.model.name for plan in plans if plan.serving and plan.serving[-1] != plan.versions[-1]}
    for plan in plans:
        steps = plan.stored_proto.ensemble_scheduling.step if plan.stored_proto else []
        loose = sorted({step.model_name for step in steps if step.model_version == -1} & moved)
        if len(loose) > 1:
            yield (
                f"The ensemble {plan.model.name!r} called the latest versions of {loose}. While a running server loads "
                "those, it can mix old ones with new ones. If they belong together, give its steps a model_version."
            )
