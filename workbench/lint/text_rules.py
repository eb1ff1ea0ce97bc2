"""Triton's own lint rules for any model, and the list of all the rules that need only the configuration."""

from __future__ import annotations

import re
from collections import Counter

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from ..config.faults import Fault, Faults, warning
from ..config.fields import backend, tensors, type_name
from ..engines.backend_rules import onnxruntime, python, pytorch
from ..engines.reshape_rules import reshapes
from ..errors import nearest
from ..tensors.description import PLATFORMS
from ..tensors.shapes import matches
from .ensemble_rules import ensemble
from .scheduler_rules import batch_tensors, batching, sequence, sequence_controls


def model(proto: ModelConfig) -> Faults:
    kind = backend(proto)
    if proto.platform and not kind and "." not in proto.name:
        fix = f'Write backend: "{proto.platform}" if that is a backend. ' + nearest(
            proto.platform, [*PLATFORMS, "ensemble"]
        )
        yield Fault("platform", f"Unknown platform {proto.platform!r}, and no backend.", fix)
    own = [platform for platform, owner in PLATFORMS.items() if owner == proto.backend]
    if own and proto.platform and proto.platform not in own:
        problem = f"The platform {proto.platform!r} does not go with the backend {proto.backend!r}."
        yield Fault("platform", problem, f'Write platform: "{own[0]}", or leave it out.')
    if proto.max_batch_size < 0:
        yield Fault("max_batch_size", "max_batch_size is negative.", "Use 0 for no batching, or the largest batch.")
    if proto.response_cache.enable and proto.model_transaction_policy.decoupled:
        yield Fault("response_cache", "A decoupled model cannot use the response cache.", "Remove response_cache.")
    for index, control in enumerate(proto.model_metrics.metric_control):
        if not control.metric_identifier.family or not control.histogram_options.buckets:
            problem = "A metric control needs a metric_identifier with a family, and histogram_options with buckets."
            yield Fault(f"model_metrics.metric_control[{index}]", problem, "Add what is missing.")
    if (
        proto.max_batch_size > 1
        and not proto.WhichOneof("scheduling_choice")
        and kind in ("pytorch", "onnxruntime", "python")
    ):
        problem = "The model takes batches, but without dynamic_batching each request runs alone."
        yield warning("max_batch_size", problem, "Add dynamic_batching {}, if its rows are independent.")


def tensor_fields(proto: ModelConfig, completes: bool | None = None) -> Faults:
    """`completes` says whether the backend can supply missing fields, where the model folder tells."""
    kind = backend(proto)
    if completes is None:
        completes = kind not in ("ensemble", "pytorch") and not (kind == "onnxruntime" and proto.input and proto.output)
    missing = "warning" if completes else "error"
    tensorrt = kind in ("tensorrt", "")
    for at, who, tensor in tensors(proto):
        if not tensor.name:
            yield Fault(at, f"An {at.partition('[')[0]} has no name.", "Give it the model's name for it.")
        if not tensor.data_type:
            yield Fault(at, f"{who} has no data_type.", "Add one, such as data_type: TYPE_FP32.", missing)
        if not tensor.dims:
            fix = "Add them; a scalar is dims: [1] with reshape { shape: [] }."
            yield Fault(f"{at}.dims", f"{who} has no dims.", fix, missing)
        if any(dim < 1 and dim != -1 for dim in tensor.dims):
            yield Fault(
                f"{at}.dims", f"{who} has dims {tensor.dims}.", "Each dimension must be 1 or more, or -1 for any size."
            )
        if getattr(tensor, "format", 0) and tensor.dims and len(tensor.dims) != 3:
            yield Fault(
                f"{at}.format", f"{who} has an image format but {len(tensor.dims)} dims.", "Give 3, or drop format."
            )
        for flag in ("is_shape_tensor", "is_non_linear_format_io"):
            if getattr(tensor, flag) and not tensorrt:
                yield Fault(f"{at}.{flag}", f"{who} sets {flag}, which only TensorRT supports.", "Remove it.")
        if tensor.is_non_linear_format_io and len(tensor.dims) != 3:
            yield Fault(f"{at}.dims", f"{who} has a non-linear format but {len(tensor.dims)} dims.", "Give 3 dims.")
    yield from reshapes(proto)
    for side in ("input", "output"):
        for name, count in Counter(tensor.name for tensor in getattr(proto, side)).items():
            if count > 1 and name:
                last = max(index for index, tensor in enumerate(getattr(proto, side)) if tensor.name == name)
                yield warning(f"{side}[{last}]", f"The {side} {name!r} is declared {count} times.", "Keep one.")


def instances(proto: ModelConfig) -> Faults:
    for index, group in enumerate(proto.instance_group):
        at = f"instance_group[{index}]"
        kind = ModelInstanceGroup.Kind.Name(group.kind)
        if group.gpus and kind in ("KIND_CPU", "KIND_MODEL"):
            yield Fault(f"{at}.gpus", f"An instance group of {kind} lists GPUs.", "Remove gpus, or use KIND_GPU.")
        if kind == "KIND_GPU" and any(gpu < 0 for gpu in group.gpus):
            yield Fault(f"{at}.gpus", f"The GPU ids {group.gpus} include a negative one.", "Ids start at 0.")
        if group.profile and backend(proto) not in ("tensorrt", ""):
            yield Fault(f"{at}.profile", "Only TensorRT models have profiles.", "Remove profile.")
        elif not all(re.match(r"\s*\+?\d", profile) for profile in group.profile):
            yield Fault(
                f"{at}.profile", f"The profiles {group.profile} are not all indexes.", 'Write them as "0", "1".'
            )
        if group.count < 0:
            yield warning(f"{at}.count", f"A count of {group.count} is replaced by the default.", "Use 1 or more.")


def warmup(proto: ModelConfig) -> Faults:
    declared = {tensor.name: tensor for tensor in proto.input}
    controls = {entry.name for entry in proto.sequence_batching.control_input}
    for index, sample in enumerate(proto.model_warmup):
        at = f"model_warmup[{index}]"
        if not sample.batch_size:
            yield warning(
                at, f"The warm-up sample {sample.name!r} has no batch_size, so it is skipped.", "Set it to 1."
            )
            continue
        for name, tensor in declared.items():
            if name not in sample.inputs and not tensor.optional:
                yield Fault(at, f"The warm-up sample lacks the input {name!r}.", "Add it.")
        for name, given in sample.inputs.items():
            here = f"{at}.inputs[key={name}]"
            who = f"The warm-up input {name!r}"
            tensor = declared.get(name)
            if -1 in given.dims:
                yield Fault(here, f"{who} has variable-size dims.", "Give fixed sizes.")
            if not given.WhichOneof("input_data_type"):
                yield Fault(here, f"{who} has no data.", "Add zero_data: true, random_data: true or input_data_file.")
            if tensor is None:
                if declared and name not in controls and not proto.batch_input:
                    yield warning(here, f"{who} is not an input of the model.", nearest(name, declared))
            elif tensor.data_type and given.data_type != tensor.data_type:
                yield Fault(here, f"{who} is {type_name(given)}.", f"Use the input's own, {type_name(tensor)}.")
            elif tensor.dims and -1 not in given.dims and not matches(given.dims, tensor.dims):
                yield Fault(
                    here, f"{who} has dims {given.dims}.", f"They must fit {tensor.dims}, without the batch axis."
                )


RULES = (
    model,
    batching,
    batch_tensors,
    sequence_controls,
    sequence,
    instances,
    warmup,
    onnxruntime,
    python,
    pytorch,
    ensemble,
)


def faults(proto: ModelConfig, completes: bool | None = None) -> list[Fault]:
    found = list(tensor_fields(proto, completes))
    for rule in RULES:
        found += rule(proto)
    return found
