"""Lint against the real server, on configs changed at random."""

import os
import random

import zoo
from test_lint import ENSEMBLE, STEP, put

import workbench as wb

SEED, COUNT = int(os.environ.get("LINT_SEED", 0)), 240
RAW = """
import triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([]) for _ in requests]
"""


def mutations(pick):
    """Changes to a config, some legal and some not. `pick` chooses among alternatives."""

    def tensor(c):
        return pick([*c.input, *c.output])

    def step(c):
        return pick(list(c.ensemble_scheduling.step))

    def control(c):
        kind, lists = (
            pick([0, 1, 2, 3]),
            pick([{}, {"int32_false_true": [0, 1]}, {"fp32_false_true": [1]}, {"data_type": pick([5, 11])}]),
        )
        c.sequence_batching.control_input.add(name=pick(["A", "B", ""])).control.add(kind=kind, **lists)

    def state(c):
        first = {
            "data_type": pick([11, 11, 8]),
            "dims": pick([[2], [2], [-1], [3]]),
            "name": pick(["s", "s", ""]),
            "zero_data": True,
        }
        c.sequence_batching.state.add(
            input_name="i", output_name="o", data_type=11, dims=pick([[2], [-1]]), initial_state=[first]
        )

    def warm(c):
        given = {
            "data_type": pick([11, 11, 8]),
            "dims": pick([[4], [4], [-1], [1, 4]]),
            **pick([{"zero_data": True}] * 3 + [{}, {"input_data_file": "none"}]),
        }
        c.model_warmup.add(name="w", batch_size=pick([0, 1, 1, 1]), inputs={"x": given})

    common = [
        lambda c: setattr(c, "max_batch_size", pick([-1, 0, 1, 4, 16])),
        lambda c: setattr(c, "name", pick(["", "other"])),
        lambda c: setattr(tensor(c), "data_type", pick([0, 8, 11])),
        lambda c: setattr(tensor(c), "name", pick(["", "z"])),
        lambda c: tensor(c).dims.__setitem__(slice(None), pick([[], [0], [-1], [-2], [5], [1, 4], [-1, 4]])),
        lambda c: tensor(c).reshape.shape.extend(pick([[], [4], [2, 2], [-1], [3], [0]])),
        lambda c: setattr(c.input[0], "format", 1),
        lambda c: setattr(tensor(c), "is_shape_tensor", True),
        lambda c: setattr(c.output[0], "label_filename", "none.txt"),
        lambda c: c.version_policy.specific.versions.extend(pick([[1], [2], [1, 2]])),
        lambda c: c.instance_group.add(kind=2, count=1, **pick([{}, {"gpus": [0]}, {"profile": ["0"]}])),
    ]
    plain = [
        lambda c: c.dynamic_batching.preferred_batch_size.append(pick([0, 2, 8, 9])),
        lambda c: c.dynamic_batching.MergeFrom(
            type(c.dynamic_batching)(
                priority_levels=pick([1, 2]),
                default_priority_level=pick([0, 1, 3]),
                preserve_ordering=pick([False, True]),
            )
        ),
        lambda c: c.batch_input.add(
            kind=0, target_name=["n"], data_type=pick([8, 9]), source_input=pick([["x"], ["q"], []])
        ),
        lambda c: c.sequence_batching.oldest.MergeFrom(
            type(c.sequence_batching.oldest)(max_candidate_sequences=2, preferred_batch_size=[pick([2, 9])])
        ),
        lambda c: setattr(c.sequence_batching.direct, "minimum_slot_utilization", pick([0, 0.5, 2])),
        lambda c: setattr(c, "platform", pick(["ensemble", "onnxruntime_onnx"])),
        control,
        state,
        warm,
    ]
    wiring = [
        lambda c: setattr(step(c), "model_name", pick(["none", "", c.name, "base"])),
        lambda c: setattr(step(c), "model_version", pick([0, 1, 2])),
        lambda c: step(c).input_map.update({pick(["x", "q"]): pick(["x", "t", "y", "q"])}),
        lambda c: step(c).output_map.update({pick(["y", "q"]): pick(["t", "y", "q"])}),
        lambda c: step(c).ClearField(pick(["input_map", "output_map"])),
        lambda c: setattr(c, "backend", "python"),
    ]
    return common + plain, common + wiring * 2


def server_verdicts(repo, names):
    """Each name, with the error of loading it or "".

    Triton sometimes crashes while it refuses a config. The model at hand is then tried again on a fresh server, and
    counts as refused if it crashes that one too.
    """
    verdicts = []
    for _ in range(6):
        first = len(verdicts)
        with wb.serve(repo, models=["base"], arguments=zoo.FAST) as server, wb.connect(server.http_url) as client:
            for name in names[first:]:
                try:
                    client.load(name, timeout=20)
                    client._manager.send_unload(name)
                    verdicts.append((name, ""))
                except wb.ConnectError as error:
                    if len(verdicts) == first:
                        verdicts.append((name, str(error)))
                    break
                except wb.WorkbenchError as error:
                    verdicts.append((name, str(error)))
        if len(verdicts) == len(names):
            return verdicts
    raise AssertionError(f"the server keeps crashing, last after {verdicts[-1][0]}")


def test_lint_agrees_with_the_real_server_on_mutated_configs(repo):
    source = zoo.add_python(repo, "base", "def infer(**inputs): return inputs['x']", zoo.X, zoo.Y, max_batch_size=8)
    (source / "model.py").write_text(RAW)
    steps = STEP.replace('value: "y"', 'value: "t"') + STEP.replace('value: "x"', 'value: "t"')
    chain = wb.Config.parse(ENSEMBLE.replace(STEP, steps).replace('"m"', '"base"'))
    pick = random.Random(SEED).choice
    for number in range(COUNT):
        ensemble = number % 3 > 0  # they load in a moment, having no process
        config = (chain if ensemble else repo["base"]).replace(name=f"m{number}")
        for _ in range(pick([1, 1, 2])):
            pick(mutations(pick)[ensemble])(config.proto)
        put(repo.path / f"m{number}", str(config), source / "model.py", "model.py")
    refused = {finding.file.parent.name: finding.message for finding in wb.lint(repo).errors}
    verdicts = server_verdicts(repo, [f"m{number}" for number in range(COUNT)])
    wrong = [
        f"{(repo.path / name / 'config.pbtxt').read_text()}server: {said}\nlint: {refused.get(name)}"
        for name, said in verdicts
        if bool(said) != (name in refused)
    ]
    assert not wrong, "\n\n".join(wrong)
    assert COUNT / 8 < len(refused) < COUNT * 7 / 8
