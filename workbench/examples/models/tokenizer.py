"""Text to BERT's three inputs, padded to the longest row of the batch."""

import numpy as np
import triton_kit as kit
from tokenizers import Padding, Tokenizer, Truncation

MAX_TOKENS = 256  # the length that MiniLM's authors use; longer text is cut


class TritonPythonModel(kit.Model):
    def setup(self) -> None:
        tokenizer = Tokenizer.from_file(self.path("tokenizer.json"))
        tokenizer.padding, tokenizer.truncation = Padding(), Truncation(MAX_TOKENS)
        self.tokenizer = tokenizer.compile()

    def infer(self, text: np.ndarray) -> dict[str, np.ndarray]:
        rows = self.tokenizer.encode_batch(text[:, 0].tolist())
        return {
            "input_ids": np.array([row.ids for row in rows]),
            "attention_mask": np.array([row.attention_mask for row in rows]),
            "token_type_ids": np.array([row.type_ids for row in rows]),
        }
