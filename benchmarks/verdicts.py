"""How often `compare` is right."""

import time

import workbench as wb

from .common import FIXED_COST, Rows, add_python, duration, scratch


def rows() -> Rows:
    with scratch() as folder:
        for name, cost in (("base", 5), ("slower", 5.55)):  # 10% of a request, with the server's own half millisecond
            add_python(folder, name, FIXED_COST, [4], parameters={"ms": cost})
        wb.Repository(folder / "models").add("lenet", wb.examples.path("lenet.onnx"))
        with wb.serve(folder / "models") as server, wb.connect(server.http_url) as client:
            for name in ("base", "lenet"):
                started = time.perf_counter()
                false = sum(wb.compare(client[name], client[name]).verdict != "inconclusive" for _ in range(40))
                each = duration((time.perf_counter() - started) / 40)
                yield f"False verdicts in 40, {name} against itself ({each} each)", str(false), "", "", "at most 2"
            found = [wb.compare(client["base"], client["slower"]) for _ in range(40)]
            caught, change = sum(c.verdict == "slower" for c in found), sum(c.ratio - 1 for c in found) / 40
            yield f"A slowdown of {change:.1%} caught, in 40", str(caught), "", "", "at least 36"
