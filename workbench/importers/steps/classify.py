"""A network's logits to a score for each class, and the best class with its score."""

import json

import numpy as np
import triton_kit as kit


class TritonPythonModel(kit.Model):
    def setup(self) -> None:
        settings = json.loads(self.path("settings.json").read_bytes())
        self.classes = np.array(settings["classes"], object)
        self.function = settings["function"]

    def infer(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        scores = logits
        if self.function == "softmax":
            scores = np.exp(logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True))
        elif self.function == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -logits))
        return {"label": self.classes[logits.argmax(axis=1)], "score": scores.max(axis=1), "scores": scores}
