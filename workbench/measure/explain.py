"""A run's figures, put into sentences."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .._helpers.display import number
from .measurements import Measurements
from .replies import Replies

_READ_TOGETHER = 0.05  # the share of replies from which it is worth a sentence


def sentences(run: Measurements) -> Iterator[str]:
    yield from cache(run)
    yield from _doubts(run)
    if len(run.latencies):
        yield from _where_time_goes(run)
        yield from _batching(run)
    if run.streams and len(run.latencies):
        yield from _streams(run)
    yield f"It ran on {run.settings['data']}."


def _streams(run: Measurements) -> Iterator[str]:
    if not len(run.samples("first_reply_p50")):
        yield "No stream had a reply with any content."
        return
    times = run.stream_times
    later = ""
    if times and len(times.gaps.ms):
        later = f", and later ones {number(run.value('between_replies_p50'))} ms apart"
    elif not times and (run.columns["replies"] > 1).any():
        means = run.columns["between_replies_ms"][run.columns["replies"] > 1]
        later = f", and a typical stream's later ones {number(np.median(means))} ms apart on average"
    yield f"The first reply typically comes after {number(run.value('first_reply_p50'))} ms{later}."
    if times and len(times.gaps.ms):
        yield from _pauses(run, times)


def _pauses(run: Measurements, times: Replies) -> Iterator[str]:
    longest = times.longest
    if len(times.stalls):
        streams = len(np.unique(times.request[times.stalls]))
        row = f" (row {run.columns['row'][longest.request]} of the data)" if "row" in run.columns else ""
        yield (
            f"{streams:,} of {len(run.latencies):,} streams stalled. The longest stall took {number(longest.ms)} ms, "
            f"after reply {longest.after:,} of request {longest.request}{row}."
        )
        if longest.together > 2:
            yield f"Then {longest.together:,} replies came at once, so they may have been held up after the model."
    else:
        yield f"The longest gap was {number(longest.ms)} ms."
    shared = np.count_nonzero(times.silences_ms == 0) / len(times.times_ms)
    if shared > _READ_TOGETHER:
        yield f"{shared:.0%} of the replies were read with the one before them, so their gaps are estimates."


def cache(run: Measurements) -> Iterator[str]:
    """What Triton's response cache had to do with a run."""
    for name, rate in run.cache_hit_rates.items():
        yield f"The response cache answered {number(100 * rate)}% of the requests to {name}."
    if run.facts.get("cache_unknown"):
        yield "The response cache is on, and the server did not say how many requests it answered."
    if run.cached:
        yield (
            "These figures are not the model's own: turn response_cache off in the config, or send only rows "
            "that the server has not seen."
        )


def _doubts(run: Measurements) -> Iterator[str]:
    if run.interrupted:
        yield "The run was interrupted; these are the requests that had ended."
    if run.lost_workers:
        yield f"{run.lost_workers} of {run.settings['workers']} workers were lost, and their requests are missing."
        if run.facts.get("worker_error"):
            yield f"The first gave: {run.facts['worker_error']}"
    if run.version_changed:
        versions = " and ".join(run.versions)
        yield f"The model was reloaded, or its replicas differ: the figures mix its versions {versions}."
    for kind, count in run.errors_by_kind.items():
        yield f"{count:,} of {len(run):,} requests failed ({kind}), the first with: {run.facts['messages'][kind]}"
    if run.overloaded:
        yield (
            f"Overloaded: {number(run.rate)} requests/s came due, but only "
            f"{number(run.throughput / run.batch_size)} were answered, so latency grows while the load lasts."
        )
        if run.unsent:
            yield f"{run.unsent:,} overdue requests were never sent, so the true latencies are higher still."
        if run.facts.get("capped"):
            yield f"Requests beyond max_in_flight={run.settings['max_in_flight']} waited here; that is counted."
    elif run.stall_ms:
        yield f"Unsteady: the server stalled for {number(run.stall_ms)} ms. Run it again."
    elif not run.steady and len(run.latencies):
        known = run.uncertainty() < 10
        yield "Unsteady: " + (
            f"the figures are known only to ±{run.uncertainty():.0%}." if known else "too few requests."
        )
    if run.facts.get("slowest_resent_ms", 0) > max(4 * run.percentile(50), 75) and not run.stall_ms:
        yield f"Some rows are slow by nature: one took {number(run.facts['slowest_resent_ms'])} ms when sent again."
    if run.client_bound:
        yield (
            f"The client is the limit: it was busy {min(run.facts['client_cpu'], 1):.0%} of the time, so the server "
            "may do more. Spread the load with executor=, or send batches."
        )
    if run.server.get("other_requests"):
        others = run.server["other_requests"]
        yield f"The server counted {others:,} requests from others, which share the model and its figures."
    if run.facts.get("server_missing"):
        yield f"There are no server figures: {run.facts['server_missing']}."


def _where_time_goes(run: Measurements) -> Iterator[str]:
    """Triton's means can be set against ours only if they cover the same requests, from start to end."""
    server = run.server
    if not server or run.cached or server.get("other_requests"):
        return
    mean, sent = run.value("mean"), float(run.columns["from_send_ms"][run.columns["error"] == 0].mean(dtype=float))
    steps, queue = server.get("steps", {}), server["queue_ms"]
    parts = {
        "waiting to be sent": mean - sent,
        "waiting in the server's queue": queue,
        "in the model": server["total_ms"] - queue,
        "in the network, the server's front end and the client": sent - server["total_ms"],
    }
    place = max(parts, key=parts.__getitem__)
    if run.streams and not ("waiting" in place and parts[place] > mean / 2):
        yield "Triton's times for a decoupled model end when its execute returns, and leave out any later replies."
        return
    yield f"The largest part of a request's time, {min(parts[place] / mean, 1):.0%}, is spent {place}."
    if "queue" in place:
        delay = run.settings.get("queue_delay_ms", 0)
        if queue < 0.5 * delay:
            yield f"That is well under the queue delay of {delay:g} ms, so batches mostly fill before it ends."
        elif queue < 1.5 * delay:
            yield f"That is mostly the queue delay of {delay:g} ms, spent waiting for a fuller batch."
        else:
            yield "More load would only add waiting; more instances or larger batches may add throughput."
    if steps and not run.streams:
        slowest = max(steps, key=lambda name: steps[name]["compute_ms"])
        yield f"The slowest step is {slowest}, at {number(steps[slowest]['compute_ms'])} ms."


def _batching(run: Measurements) -> Iterator[str]:
    settings, achieved = run.settings, run.server.get("batch_size")
    if run.cached or run.streams:
        return
    if not achieved or run.server.get("steps") or settings.get("max_batch_size", 0) <= run.batch_size:
        return
    crowded = run.server["queue_ms"] > run.server["compute_ms"] and (run.rate or run.concurrency > 2)
    if crowded and not settings["dynamic_batching"]:
        yield f"Batches stay at {run.batch_size} because the config has no dynamic_batching."
    elif crowded and settings["shapes"] > 1 and achieved < 2 * run.batch_size:
        yield f"Batches stay near {run.batch_size} because shapes differ: only equal ones join. Pad them."
    elif achieved >= 1.1 * run.batch_size:
        yield f"The server joins requests into batches of {number(achieved)} rows on average."
