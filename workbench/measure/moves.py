"""Which candidates are worth trying next, given the best so far and a run of it."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

from .run import Run
from .tuned import Plan, Setting

_BUSY = 0.25  # a step matters if its instances are this busy, as a share of the busiest step's
_SLOW = 0.15  # or if requests spend this share of their time in it


class Choices(NamedTuple):
    """The values to try for one model, in ascending order. One that cannot batch has no sizes and no delays."""

    name: str
    max_batch_sizes: Sequence[int]
    queue_delays_ms: Sequence[float]
    instances: Sequence[int]


def neighbours(plan: Plan, run: Run, choices: Sequence[Choices], tried: Container[Plan]) -> list[Plan]:
    """The untried plans near this one, the most promising first."""
    rows = run.concurrency * run.batch_size  # in flight
    steps = _steps_that_matter(plan, run, choices)

    # A batch limit that is never reached does no harm, so the first moves all begin by raising it to the largest.
    opened = plan
    for step in steps:
        opened = _with(opened, step, _opened(plan[step], choices[step], rows))
    first_moves = opened not in tried
    base = opened if first_moves else plan

    # Where two steps are equally slow, neither gains alone.
    doubled = base
    for step in steps:
        more = [count for count in choices[step].instances if count > base[step].instances]
        if more:
            doubled = _with(doubled, step, base[step]._replace(instances=more[0]))

    by_step = [
        [_with(base, step, setting) for setting in _near(base[step], choices[step], rows, first_moves)]
        for step in steps
    ]
    singles = [move for moves in itertools.zip_longest(*by_step) for move in moves if move]
    return [move for move in dict.fromkeys([opened, doubled, *singles]) if move not in tried]


def _with(plan: Plan, step: int, setting: Setting) -> Plan:
    return (*plan[:step], setting, *plan[step + 1 :])


def _steps_that_matter(plan: Plan, run: Run, choices: Sequence[Choices]) -> list[int]:
    """Their places in the plan, the busiest first. Without the server's figures, all of them."""
    figures = [run.server.get("steps", {}).get(each.name) for each in choices]
    if not all(figures):
        return list(range(len(plan)))
    busy = [
        (each["input_ms"] + each["compute_ms"] + each["output_ms"]) / max(each["batch_size"], 1) / setting.instances
        for each, setting in zip(figures, plan, strict=True)
    ]
    total_ms = sum(each["total_ms"] for each in figures)
    steps = [
        step
        for step, each in enumerate(figures)
        if busy[step] >= _BUSY * max(busy) or each["total_ms"] >= _SLOW * total_ms
    ]
    return sorted(steps, key=lambda step: -busy[step])


def _opened(setting: Setting, choices: Choices, rows: int) -> Setting:
    """With dynamic batching and the largest limit, unless the load does not fill the batches as they are."""
    if not choices.max_batch_sizes or (setting.joins and rows <= setting.max_batch_size):
        return setting
    delay = choices.queue_delays_ms[0] if setting.queue_delay_ms is None else setting.queue_delay_ms
    return Setting(choices.max_batch_sizes[-1], delay, setting.instances)


def _near(setting: Setting, choices: Choices, rows: int, bold: bool) -> list[Setting]:
    """The settings that differ in one field, giving each field its turn."""
    counts = _adjacent(choices.instances, setting.instances, above=2 if bold else 1)
    by_field = [[setting._replace(instances=int(count)) for count in counts]]
    if choices.max_batch_sizes and not bold:  # these depend on how many rows the opened model has in flight
        delay = setting.queue_delay_ms
        joining = setting._replace(queue_delay_ms=choices.queue_delays_ms[0] if delay is None else delay)
        delays = choices.queue_delays_ms[:1] if delay is None else _adjacent(choices.queue_delays_ms, delay)
        by_field.append([setting._replace(queue_delay_ms=other) for other in delays])
        sizes = _other_sizes(setting, choices.max_batch_sizes, rows)
        by_field.append([joining._replace(max_batch_size=size) for size in sizes])
    return [move for moves in itertools.zip_longest(*by_field) for move in moves if move]


def _other_sizes(setting: Setting, sizes: Sequence[int], rows: int) -> list[int]:
    """The limits that would make other batches of this many rows in flight."""
    smaller = [size for size in sizes if size < setting.max_batch_size and size * setting.instances < rows]
    if setting.joins and rows <= setting.max_batch_size:
        return smaller[-2:]
    larger = [size for size in sizes if size > setting.max_batch_size]
    return [*larger[-2:-1], *smaller[-2:], *larger[:1]]


def _adjacent(values: Sequence[float], current: float, above: int = 1) -> list[float]:
    """The next values above, and the next below."""
    higher = [value for value in values if value > current]
    lower = [value for value in values if value < current]
    return higher[:above] + lower[-1:]
