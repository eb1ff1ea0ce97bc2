"""The models that an imported ensemble is made of, before they are stored."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..config.generate import Tensors
from ..config.model_config import Config

STEPS = Path(__file__).with_name("steps")
TEXT = ("BYTES", [1])
TOKENS = ("INT64", [-1])
SPANS = ("INT64", [-1, 3])


@dataclass
class Part:
    """One model: a config without a name, and a folder with the files of its version."""

    role: str  # the end of its name
    config: Config
    folder: Path


@dataclass
class Tokenizing:
    """How text becomes tokens."""

    description: str  # the content of a tokenizer.json
    outputs: Sequence[str]
    max_length: int
    cuts_left: bool = False
    pad_id: int = 0
    pad_token: str = "[PAD]"
    pad_type_id: int = 0
    prompt: str = ""  # what goes before each text
    pair: str = ""  # "optional" or "required", if it takes a second text
    keeps_empty_pair: bool = False  # whether an empty second text still gets its separator

    def configured(self, pads: bool = True) -> str:
        """The description with these settings in it, which every version of tokenizers reads alike."""
        description = json.loads(self.description)
        description["truncation"] = {
            "direction": "Left" if self.cuts_left else "Right",
            "max_length": self.max_length,
            "strategy": "LongestFirst",
            "stride": 0,
        }
        padding = {
            "strategy": "BatchLongest",
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": self.pad_id,
            "pad_type_id": self.pad_type_id,
            "pad_token": self.pad_token,
        }
        description["padding"] = padding if pads else None
        return json.dumps(description, ensure_ascii=False)


def step(
    scratch: Path, role: str, code: str, inputs: Tensors, outputs: Tensors, settings: Mapping[str, object] | None = None
) -> Part:
    """A ready-made Python step, written under `scratch`. `code` is its file in steps/."""
    folder = scratch / role
    folder.mkdir(exist_ok=True)
    shutil.copyfile(STEPS / code, folder / "model.py")
    if settings is not None:
        (folder / "settings.json").write_text(json.dumps(settings, indent=1), "utf-8")
    return Part(role, Config.from_specs(inputs=inputs, outputs=outputs, gpus=False), folder)


def tokenize(scratch: Path, how: Tokenizing) -> Part:
    inputs = {"text": TEXT, "text_pair": TEXT} if how.pair else {"text": TEXT}
    outputs = {name: SPANS if name == "spans" else TOKENS for name in how.outputs}
    settings = {"prompt": how.prompt, "keeps_empty_pair": how.keeps_empty_pair}
    part = step(scratch, "tokenize", "tokenizer.py", inputs, outputs, settings)
    (part.folder / "tokenizer.json").write_text(how.configured(), "utf-8")
    shutil.copyfile(STEPS / "token_spans.py", part.folder / "token_spans.py")
    if how.pair == "optional":
        part.config.proto.input[1].optional = True
    return part


def picture(scratch: Path, settings: Mapping[str, object], dims: Sequence[int]) -> Part:
    return step(scratch, "picture", "picture.py", {"image": TEXT}, {"pixel_values": ("FP32", list(dims))}, settings)


def pool(scratch: Path, width: int) -> Part:
    """For a network that ends with a vector for each token."""
    inputs = {"last_hidden_state": ("FP32", [-1, width]), "attention_mask": TOKENS}
    return step(scratch, "pool", "pool.py", inputs, {"embedding": ("FP32", [width])})


def classify(scratch: Path, classes: Sequence[str], function: str) -> Part:
    """`function` makes scores of the logits: "softmax", "sigmoid" or "none"."""
    scores = ("FP32", [len(classes)])
    outputs = {"label": TEXT, "score": ("FP32", [1]), "scores": scores}
    settings = {"classes": list(classes), "function": function}
    part = step(scratch, "classify", "classify.py", {"logits": scores}, outputs, settings)
    part.config = part.config.replace(labels={"scores": list(classes)})
    return part


def entities(scratch: Path, classes: Sequence[str], aggregation: str, ignored: Sequence[str]) -> Part:
    inputs = {"logits": ("FP32", [-1, len(classes)]), "spans": SPANS}
    settings = {"classes": list(classes), "aggregation": aggregation, "ignored": list(ignored)}
    return step(scratch, "entities", "entities.py", inputs, {"entities": TEXT}, settings)
