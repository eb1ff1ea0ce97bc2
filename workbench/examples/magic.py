"""`%%needs_triton`, for the cells of a notebook that only a real server can run."""

from __future__ import annotations

import sys

_LEFT_OUT = (
    "This cell needs a Triton server, and the models are running in this process. "
    "Set WORKBENCH_URL to a server, or open the notebook on Linux or in WSL2."
)


def register(has_triton: bool) -> None:
    """Give the running IPython, if there is one, the cell magic."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return

    def without_marker(lines: list[str]) -> list[str]:
        return ["\n", *lines[1:]] if lines and lines[0].strip() == "%%needs_triton" else lines

    def needs_triton(line: str, cell: str) -> None:
        print(_LEFT_OUT)

    # With a server the marker is only dropped, so that the cell runs as any other does.
    transforms = shell.input_transformers_cleanup
    transforms[:] = [transform for transform in transforms if getattr(transform, "__module__", "") != __name__]
    if has_triton:
        transforms.append(without_marker)
    shell.register_magic_function(needs_triton, "cell")
