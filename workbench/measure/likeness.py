"""Whether two runs measured the same thing."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .run import Run


def differences(baseline: Run, candidate: Run) -> Iterator[str]:
    """A sentence for each difference in model, load or input. The server and the model's version may differ."""
    for what, describe in (("model", _model), ("load", _load), ("input", _source)):
        theirs, ours = describe(baseline), describe(candidate)
        if theirs != ours:
            yield f"The baseline had another {what}: {theirs}, against {ours}."
    theirs_sent, ours_sent = baseline.facts.get("input"), candidate.facts.get("input")
    if not theirs_sent or not ours_sent:  # an optional part of a saved run
        return
    for option in ("parameters", "outputs"):
        if theirs_sent[option] != ours_sent[option]:
            yield f"The baseline's requests had other {option}: {theirs_sent[option]}, against {ours_sent[option]}."
    comparable = _source(baseline) == _source(candidate) and baseline.batch_size == candidate.batch_size
    if comparable and theirs_sent["fingerprint"] != ours_sent["fingerprint"]:
        yield "The baseline had another input: the data differs in its values, shapes or order."


def _model(run: Run) -> str:
    return repr(run.settings["model"])


def _load(run: Run) -> str:
    parts = [f"rate {run.rate:.6g}" if run.rate else f"concurrency {run.concurrency}", f"batch_size {run.batch_size}"]
    if run.settings.get("poisson"):
        parts.append("poisson")
    if run.settings.get("workers", 1) > 1:
        parts.append(f"{run.settings['workers']} workers")
    return " and ".join(parts)


def _source(run: Run) -> str:
    """What the requests were drawn from. Where a saved run does not say, its description of the data tells."""
    if "input" in run.facts:
        return run.facts["input"]["source"]
    source = re.sub(r"a sample of \d+ of your (\d+) rows", r"\1 rows of your data", run.settings["data"])
    return re.sub(r"^1 rows", "1 row", source)
