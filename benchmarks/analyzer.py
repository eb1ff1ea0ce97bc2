"""`tune` beside Model Analyzer's quick search. It needs a current Triton, named by WORKBENCH_TRITON."""

import os

import workbench as wb
from workbench._helpers.display import number

from . import peers
from .common import Rows, duration, scratch
from .tuning import LIMIT, Entrant, add_lenet, in_turns, tuned


def rows() -> Rows:
    if not os.environ.get("WORKBENCH_TRITON"):
        yield "Model Analyzer", "not run: it needs WORKBENCH_TRITON"
        return
    images = wb.examples.digits()[0]
    with scratch() as folder:
        repo = wb.Repository(folder / "models")
        add_lenet(repo)
        with wb.serve(repo) as server, wb.connect(server.grpc_url) as client:
            ours, our_seconds = tuned(client["lenet"], images)
            text, concurrency, seconds = peers.model_analyzer(server, "lenet", LIMIT)
            beside = f"Model Analyzer's quick search {duration(seconds)}"
            yield "Time to tune lenet", duration(our_seconds), beside, f"{seconds / our_seconds:.1f}", "10"

            (folder / "theirs.pbtxt").write_text(text)
            configs = {"lenet": wb.Config.read(folder / "theirs.pbtxt").replace(name="lenet")}
            # Its config gets the better of its own concurrency and ours.
            entrants = [ours, Entrant(configs, concurrency), Entrant(configs, ours.concurrency)]
            mine, *theirs = in_turns(client, repo.path / "lenet", images, entrants, 0.6)
            beside = f"Model Analyzer's config {number(max(theirs))}"
            yield "Rows/s of the tuned lenet", number(mine), beside, f"{mine / max(theirs):.2f}", "1"
