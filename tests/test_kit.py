"""Models written with the kit: each request gets its own values, and an error says where it arose."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zoo

import workbench as wb
from workbench.engines import kit

OPEN = {"x": ("FP32", [-1])}, {"y": ("FP32", [-1])}
REUSES = """
    buffer = np.zeros(64, "f4")
    def infer(x):
        y = buffer[: x.size].reshape(x.shape)
        x *= 2
        y[:] = x
        if (x == 26).any():
            raise kit.InvalidArgument("13 is unlucky")
        return y
"""
HANDLES = """
    class TritonPythonModel(kit.Model):
        buffer = np.zeros((1, 1), "f4")
        def handle(self, request):
            self.buffer[:] = request["x"].array() * request.parameters["factor"]
            return self.buffer
"""
FAILS = """
    def check(x):
        if x[0, 0] == 1:
            np.ones(2).dot(np.ones(3))
        if x[0, 0] == 2:
            open(os.path.join(os.path.dirname(__file__), "absent.txt"))
        raise kit.InvalidArgument("too large")
    def infer(x):
        return check(x)
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    repo = wb.Repository(tmp_path_factory.mktemp("kit") / "models")
    waits = {"max_batch_size": 4, "queue_delay_ms": 20_000, "instances": 1}  # four requests make one batch
    zoo.add_python(repo, "reuses", REUSES, {"x": ("FP32", [-1], {"allow_ragged_batch": True})}, OPEN[1], **waits)
    zoo.add_python(repo, "handles", HANDLES, *OPEN, **waits)
    zoo.add_python(repo, "fails", FAILS, zoo.X, zoo.Y)
    repo.add("outer", config=wb.Config.ensemble("outer", [repo["fails"]]))
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.http_url) as client:
        yield client


def together(call, rows):
    def attempt(row):
        try:
            return call(row)["y"][0].tolist()
        except wb.ModelError:
            return "refused"

    with ThreadPoolExecutor(len(rows)) as pool:
        return list(pool.map(attempt, rows))


def test_requests_of_several_shapes_get_their_own_values_from_a_reused_buffer(served):
    assert together(served["reuses"].infer, [[[1]], [[2, 3]], [[4]], [[5, 6, 7]]]) == [[2], [4, 6], [8], [10, 12, 14]]


def test_the_halves_of_a_failed_batch_get_their_own_values_from_unchanged_inputs(served):
    assert together(served["reuses"].infer, [[[1]], [[13]], [[3]], [[4]]]) == [[2], "refused", [6], [8]]


def test_handle_answers_each_request_with_its_own_parameters(served):
    model = served["handles"]
    answers = together(lambda factor: model.infer([[3]], parameters={"factor": factor}), [1, 2, 3, 4])
    assert answers == [[3], [6], [9], [12]]


def test_replies_do_not_change_once_they_are_given():
    def count(x):
        for _ in range(3):
            x += 1
            yield x[:]

    config = wb.Config.from_specs("count", inputs=OPEN[0], outputs=OPEN[1], max_batch_size=0, decoupled=True)
    model = kit.model(count)()
    model.start(config.to_dict(), Path())
    replies = list(model.replies(kit.Request({"x": np.zeros(1, "f4")})))
    assert [reply["y"].item() for reply in replies] == [1, 2, 3]


@pytest.mark.parametrize("name", ["fails", "outer"])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (1, r"ValueError: shapes .* \(fails/1/model\.py, line 7\)"),
        (2, r"FileNotFoundError: .* 'fails/1/absent\.txt' \(fails/1/model\.py, line 9\)"),
        (3, "too large"),
    ],
)
def test_an_error_names_the_step_the_file_and_the_line(served, name, value, message):
    with pytest.raises(wb.ModelError, match=f"model 'fails': {message}") as caught:
        served[name].infer([value] * 4)
    assert str(caught.value).count("model 'fails'") == 1


def test_an_uploaded_model_names_no_folder_of_the_server(served):
    model = served.upload(served.server.repository / "fails", name="sent")
    with pytest.raises(wb.ModelError, match=r"model 'sent': ValueError: .* \(sent/1/model\.py, line 7\)"):
        model.infer([1] * 4)


def test_a_dataframe_gives_a_column_to_each_output(tmp_path):
    source = "import pandas as pd, triton_kit as kit\n"
    source += "TritonPythonModel = kit.model(lambda x: pd.DataFrame({'high': x.max(1), 'low': x.min(1)}))\n"
    (tmp_path / "table.py").write_text(source)
    outputs = {"low": ("FP32", [1]), "high": ("FP32", [1])}
    with wb.local(tmp_path / "table.py", inputs={"x": ("FP32", [2])}, outputs=outputs, max_batch_size=8) as model:
        assert model.infer([[1, 2], [4, 3]]).to_pandas().to_dict("list") == {"low": [1, 3], "high": [2, 4]}
