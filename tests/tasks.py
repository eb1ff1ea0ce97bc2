"""Small models with the tensors of the imported tasks."""

import zoo

import workbench as wb

CLASSES = ["NEGATIVE", "NEUTRAL", "POSITIVE"]
TEXT, NUMBER = (str, [1]), ("FP32", [1])

SENTIMENT = """
    def infer(text, text_pair=None):
        best = [2 if "good" in row else 0 if "bad" in row else 1 for row in text[:, 0]]
        scores = np.eye(3, dtype="f4")[best] * 0.7 + 0.1
        return np.array(["NEGATIVE", "NEUTRAL", "POSITIVE"], object)[best], scores.max(1), scores
"""
HOPEFUL = """
    def infer(text):
        time.sleep(0.01)
        return np.eye(3, dtype="f4")[[0 if "bad" in row else 2 for row in text[:, 0]]]
"""
RERANK = """
    def infer(text, text_pair):
        return np.array([len(set(a.split()) & set(b.split())) for a, b in zip(text[:, 0], text_pair[:, 0])], "f4")
"""
NAMES = """
    import json, re
    def infer(text):
        def spans(row):
            found = re.finditer("[A-Z][a-z]+", row)
            return [{"label": "PER", "start": m.start(), "end": m.end(), "score": 0.9} for m in found]
        return np.array([json.dumps(spans(row)) for row in text[:, 0]], object)
"""


def serve(folder):
    """Yields a client, for a fixture."""
    repo = wb.Repository(folder / "models")
    inputs = {"text": TEXT, "text_pair": (*TEXT, {"optional": True})}
    scores, vector = {"scores": ("FP32", [3])}, ("FP32", [4])
    outputs = {"label": TEXT, "score": NUMBER, **scores}
    zoo.add_python(repo, "sentiment", SENTIMENT, inputs, outputs, labels={"scores": CLASSES})
    zoo.add_python(repo, "hopeful", HOPEFUL, {"text": TEXT}, scores, labels=CLASSES)
    backwards = HOPEFUL.replace('0 if "bad" in row else 2', '2 if "bad" in row else 0')
    zoo.add_python(repo, "backwards", backwards, {"text": TEXT}, scores, labels=CLASSES[::-1])
    zoo.add_python(repo, "rerank", RERANK, {"text": TEXT, "text_pair": TEXT}, {"score": NUMBER})
    zoo.add_python(repo, "names", NAMES, {"text": TEXT}, {"entities": TEXT})
    zoo.add_python(repo, "dot", "def infer(a, b): return (a * b).sum(1)", {"a": vector, "b": vector}, {"y": NUMBER})
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.http_url) as client:
        yield client
