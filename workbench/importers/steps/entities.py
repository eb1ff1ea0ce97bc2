"""Each token's probabilities to the entities of a text: a JSON list of label, start, end and score."""

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import triton_kit as kit


class Tagged(NamedTuple):
    """A token or a word, with its best class, such as B-PER."""

    tag: str
    score: float
    start: int
    end: int

    @property
    def kind(self) -> str:
        return self.tag[2:] if self.tag.startswith(("B-", "I-")) else self.tag


class TritonPythonModel(kit.Model):
    def setup(self) -> None:
        settings = json.loads(self.path("settings.json").read_bytes())
        self.classes = settings["classes"]
        self.ignored = settings["ignored"]
        self.aggregation = settings["aggregation"]  # "simple" tags each token; the others tag whole words

    def infer(self, logits: np.ndarray, spans: np.ndarray) -> list[str]:
        scores = np.exp(logits - logits.max(axis=-1, keepdims=True))
        scores /= scores.sum(axis=-1, keepdims=True)
        answers = []
        for row_scores, row_spans in zip(scores, spans, strict=True):
            is_text = row_spans[:, 0] >= 0
            entities = self.entities(self.tagged(row_scores[is_text], row_spans[is_text]))
            answers.append(json.dumps([entity for entity in entities if entity["label"] not in self.ignored]))
        return answers

    def tagged(self, scores: np.ndarray, spans: np.ndarray) -> Iterator[Tagged]:
        places = spans.tolist()
        firsts = [
            index for index, span in enumerate(places) if index == 0 or self.aggregation == "simple" or not span[2]
        ]
        for first, stop in zip(firsts, [*firsts[1:], len(places)], strict=False):
            pieces = scores[first:stop]
            if self.aggregation == "average":
                chosen = pieces.mean(axis=0)
            elif self.aggregation == "max":
                chosen = pieces[pieces.max(axis=1).argmax()]
            else:
                chosen = pieces[0]
            best = chosen.argmax()
            yield Tagged(self.classes[best], float(chosen[best]), places[first][0], places[stop - 1][1])

    def entities(self, items: Iterator[Tagged]) -> Iterator[dict[str, object]]:
        """Neighbours of one kind are one entity, up to a tag that begins another."""
        groups: list[list[Tagged]] = []
        for item in items:
            if groups and groups[-1][-1].kind == item.kind and not item.tag.startswith("B-"):
                groups[-1].append(item)
            else:
                groups.append([item])
        for group in groups:
            yield {
                "label": group[0].tag.split("-", 1)[-1],
                "start": group[0].start,
                "end": group[-1].end,
                "score": round(sum(item.score for item in group) / len(group), 6),
            }
