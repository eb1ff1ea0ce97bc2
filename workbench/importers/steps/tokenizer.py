"""Text, or pairs of texts, to a network's inputs. tokenizer.json says where to cut and how to pad."""

import json

import numpy as np
import triton_kit as kit
from token_spans import Locator
from tokenizers import Tokenizer

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TritonPythonModel(kit.Model):
    def setup(self) -> None:
        self.settings = json.loads(self.path("settings.json").read_bytes())
        text = self.path("tokenizer.json").read_text("utf-8")
        tokenizer = Tokenizer.from_str(text)
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from tokenizers 1.0
        if "spans" in self.outputs:
            self.locator = Locator(json.loads(text), self.tokenizer)

    def infer(self, text: np.ndarray, text_pair: np.ndarray | None = None) -> dict[str, np.ndarray]:
        texts = [self.settings.get("prompt", "") + each for each in text[:, 0]]
        items: list[str | tuple[str, str]] = list(texts)
        if text_pair is not None:
            keeps_empty = self.settings.get("keeps_empty_pair")
            pairs = zip(texts, text_pair[:, 0], strict=True)
            items = [(first, second) if second or keeps_empty else first for first, second in pairs]
        rows = self.tokenizer.encode_batch(items)
        if not all(any(row.attention_mask) for row in rows):
            raise kit.InvalidArgument("input 'text' gives no tokens, and this model needs one at least.")

        outputs = {}
        for name, field in FIELDS.items():
            if name in self.outputs:
                outputs[name] = np.array([getattr(row, field) for row in rows], np.int64)
        if "spans" in self.outputs:
            outputs["spans"] = np.array([self.locator.spans(*pair) for pair in zip(texts, rows, strict=True)], np.int64)
        return outputs
