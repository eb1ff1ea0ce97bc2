"""What users see of the package: its names, their docstrings, and what each imports."""

import inspect
import re
import subprocess
import sys

import pytest

import workbench as wb
from workbench.client.caller import REQUEST_OPTIONS
from workbench.client.sequence import ModelSequence
from workbench.config.options import OPTIONS as CONFIG_OPTIONS
from workbench.measure.benchmark import BENCH_OPTIONS
from workbench.measure.workload import OPTIONS as WORKLOAD_OPTIONS
from workbench.tensors.inputs.images import OPTIONS as IMAGE_OPTIONS

CONFIG = [*CONFIG_OPTIONS, "labels"]
FILE = ["example", "dynamic_axes"]

# What each call takes behind its `**options`. Where it can, this comes from the list that the code itself checks.
HIDDEN_OPTIONS = {
    "Model.infer": REQUEST_OPTIONS,
    "Model.map": REQUEST_OPTIONS,
    "Model.stream": REQUEST_OPTIONS,
    "Model.inspect": ("request_id", "parameters", "priority"),
    "ModelSequence.infer": REQUEST_OPTIONS,
    "ModelSequence.stream": REQUEST_OPTIONS,
    "read_inputs": IMAGE_OPTIONS,
    "Config.from_model": CONFIG,
    "Config.from_specs": CONFIG,
    "Config.from_description": CONFIG,
    "Config.ensemble": CONFIG,
    "Config.replace": CONFIG,
    "Config.from_registry": ["endpoint_url", "key", "secret"],
    "Repository.add": CONFIG + FILE,
    "Repository.push": ["endpoint_url", "key", "secret"],
    "local": CONFIG + FILE,
    "bench": BENCH_OPTIONS,
    "sweep": BENCH_OPTIONS,
    "capacity": WORKLOAD_OPTIONS,
    "compare": WORKLOAD_OPTIONS,
    "tune": WORKLOAD_OPTIONS,
    "verify": ["outputs", "pad", "trim", "timeout", "parameters"],
    "evaluate": ["outputs", "pad", "priority", "timeout", "parameters"],
    "examples.connect": list(inspect.signature(wb.connect).parameters)[1:],
}


def public_callables():
    """Every function and method that the manual's reference leads to, by name."""
    found = {name: getattr(wb, name) for name in wb._HOMES} | {"ModelSequence": ModelSequence}
    for module in wb._MODULES:
        found |= {f"{module}.{name}": getattr(getattr(wb, module), name) for name in getattr(wb, module).__all__}
    for name, value in found.items():
        if inspect.isfunction(value) or hasattr(value, "__wrapped__"):
            yield name, value
        elif inspect.isclass(value):
            for member, method in inspect.getmembers(value, lambda m: inspect.isfunction(m) or inspect.ismethod(m)):
                if not member.startswith("_") and method.__module__.startswith("workbench"):
                    yield f"{name}.{member}", method


CALLABLES = dict(public_callables())


def parameters(function):
    return [parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"]


def explanations(function):
    """The text for each name in the docstring's `Args:`."""
    section = re.search(r"^Args:\n((?: +.*\n?)+)", inspect.getdoc(function), re.MULTILINE)
    entries = re.findall(r"^    \**(\w+): (.*(?:\n {8}.*)*)", section[1] if section else "", re.MULTILINE)
    return dict(entries)


@pytest.mark.parametrize("name", CALLABLES)
def test_the_docstring_explains_each_parameter_with_its_unit_and_default(name):
    function = CALLABLES[name]
    assert inspect.getdoc(function)
    explained = explanations(function)
    assert list(explained) == [parameter.name for parameter in parameters(function)]
    for parameter in parameters(function):
        text = explained[parameter.name].lower()
        if parameter.default is not parameter.empty:
            assert "default" in text, parameter.name
        if type(parameter.default) in (int, float):
            assert f"{parameter.default:g}" in text.replace(",", ""), parameter.name
        if re.fullmatch(r"timeout|duration|warmup|budget|rate|.*_ms", parameter.name):
            assert "second" in text, parameter.name
        if parameter.kind is parameter.VAR_KEYWORD:
            assert [each for each in HIDDEN_OPTIONS[name] if each not in explained and f"`{each}`" not in text] == []


@pytest.mark.parametrize("name", [name for name in CALLABLES if name not in HIDDEN_OPTIONS])
def test_a_misspelt_option_gets_the_nearest_name(name):
    """Calls with `**options` need a model or a file to get as far, and are tested with those."""
    function = CALLABLES[name]
    options = [parameter.name for parameter in parameters(function) if parameter.default is not parameter.empty]
    for option in options:
        with pytest.raises(wb.InputError, match=f"Did you mean '{option}'"):
            function(**{option + option[-1]: None})


def test_tab_offers_only_what_is_public(http):
    def offered(value):
        return {name for name in dir(value) if not name.startswith("_")}

    calls = {"infer", "map", "stream", "inspect", "sequence", "metadata", "refresh", "close"}
    assert offered(http["double"]) == calls | {
        "name",
        "version",
        "inputs",
        "outputs",
        "config",
        "partial",
        "check_outputs",
    }
    errors = {name for name in offered(wb) if name.endswith(("Error", "Warning"))} | {"Interrupted"}
    assert offered(wb) == {*wb._HOMES, *wb._MODULES, *errors}


def test_connecting_and_calling_a_model_imports_no_add_on(server):
    script = f"""
import sys
import workbench as wb
for url in {server.http_url, server.grpc_url}:
    with wb.connect(url) as client:
        model = client["chain"]
        assert model.infer([1, 2, 3, 4])["double_y"].sum() == 36
        assert len(model.map([[1, 2, 3, 4]] * 50)["double_y"]) == 50
        assert "chain" in repr(client) and "double" in repr(model) and model.config.max_batch_size == 8
        assert len(client.models()) and len(client.statistics())
print(*sorted({{name.split(".")[1] for name in sys.modules if name.startswith("workbench.")}}))
"""
    loaded = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    assert loaded == ["_helpers", "client", "config", "errors", "tensors", "wire"]


def test_lint_is_the_function_even_after_its_package_is_imported():
    script = "import workbench.lint.findings, workbench as wb; assert wb.lint.__module__.endswith('linter')"
    subprocess.run([sys.executable, "-c", script], check=True)
