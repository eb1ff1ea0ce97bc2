"""Real models from Hugging Face, served, against their own libraries."""

import io
import json
import os
import subprocess
import sys

import matplotlib.cbook
import numpy as np
import pytest
import sentence_transformers
import transformers
import zoo
from PIL import Image

import workbench as wb

pytestmark = pytest.mark.timeout(900)  # the first run downloads 1 GB

NAMES = {
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "people": "dslim/bert-base-NER",
    "resnet": "microsoft/resnet-50",
}
TEXTS = [
    "Marie Curie moved from Warsaw to Paris, and loved the Sorbonne.",
    "The crème brûlée at Émile's in Montréal was awful",
    "👍🏽 Tokyo 東京 is great 🎉🎉",
    "",
    " \n",
    "Angela Merkel [SEP] spoke\x00 in Berlin.",
    "Lisbon was wonderful, said Nelson Mandela. " * 90 + "But it was terrible. " * 50,
]


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    repo = wb.Repository(tmp_path_factory.mktemp("imported"))
    for name, source in NAMES.items():
        repo.add(name, f"hf://{source}")
    repo.add("sentiment8", f"hf://{NAMES['sentiment']}@main", precision="int8")
    return repo


@pytest.fixture(scope="module")
def served(imported):
    with wb.serve(imported, arguments=zoo.FAST) as server, wb.connect(server.grpc_url) as client:
        yield client


def test_sentiment(served):
    pipeline = transformers.pipeline("text-classification", NAMES["sentiment"], truncation=True)
    for inputs in ({"text": TEXTS}, {"text": TEXTS, "text_pair": TEXTS[::-1]}):
        expected = pipeline([dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)])
        table = served["sentiment"].map(inputs).to_pandas()
        assert table["label"].tolist() == [answer["label"] for answer in expected]
        np.testing.assert_allclose(table["score"], [answer["score"] for answer in expected], atol=1e-4)
    assert served["sentiment"].infer("Superb.", top_k=1, outputs="scores").labels()["label"][0] == "POSITIVE"


def test_int8_is_close_and_a_row_does_not_depend_on_its_batch(served):
    texts = [*wb.examples.sentences()[0][:12], "I loved it.", "A dreadful film.", TEXTS[1]]
    together = served["sentiment8"].infer([*texts, TEXTS[0] * 12])["scores"][:-1]
    np.testing.assert_allclose(
        served["sentiment8"].map(texts, batch_size=1, concurrency=1)["scores"], together, atol=1e-3
    )
    errors = np.abs(together - served["sentiment"].map(texts)["scores"])
    assert 0 < np.median(errors) < 0.01


def test_embeddings(served):
    expected = sentence_transformers.SentenceTransformer(NAMES["embed"]).encode(TEXTS)
    np.testing.assert_allclose(served["embed"].map(TEXTS)["embedding"], expected, atol=1e-5)


def test_reranking(served):
    query = "Where did Marie Curie study?"
    expected = sentence_transformers.CrossEncoder(NAMES["rerank"]).predict([(query, text) for text in TEXTS])
    np.testing.assert_allclose(served["rerank"].map(text=query, text_pair=TEXTS)["score"][:, 0], expected, atol=1e-4)


def test_entities(served):
    pipeline = transformers.pipeline("token-classification", NAMES["people"], aggregation_strategy="simple")
    given = [json.loads(row) for row in served["people"].map(TEXTS).text("entities")[:, 0]]
    for ours, theirs in zip(given, pipeline(TEXTS), strict=True):
        places = [(entity["entity_group"], entity["start"], entity["end"]) for entity in theirs]
        assert [(entity["label"], entity["start"], entity["end"]) for entity in ours] == places
        np.testing.assert_allclose([each["score"] for each in ours], [each["score"] for each in theirs], atol=1e-4)
    assert [TEXTS[0][entity["start"] : entity["end"]] for entity in given[0]][:2] == ["Marie Curie", "Warsaw"]


def saved(picture, form, **options):
    file = io.BytesIO()
    picture.save(file, form, **options)
    return file.getvalue()


def test_images(served):
    with matplotlib.cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = Image.open(file).copy()
    sideways = Image.Exif()
    sideways[0x0112] = 6
    files = [
        saved(photo, "JPEG"),
        saved(photo.rotate(90, expand=True), "JPEG", exif=sideways),
        saved(photo.convert("L").resize((97, 131)), "PNG"),
        saved(photo.convert("RGBA").crop((0, 100, 511, 301)), "WEBP"),
        saved(photo.convert("P"), "GIF"),
    ]
    expected = transformers.pipeline("image-classification", NAMES["resnet"])(
        [Image.open(io.BytesIO(raw)) for raw in files]
    )
    table = served["resnet"].map(files).to_pandas()
    assert table["label"].tolist() == [ranked[0]["label"] for ranked in expected]
    np.testing.assert_allclose(table["score"], [ranked[0]["score"] for ranked in expected], atol=0.005)

    assert served["resnet"].infer(saved(Image.new("RGB", (1, 60_000)), "PNG"))["scores"].shape == (1, 1000)
    with pytest.raises(wb.InputError, match="read_inputs"):
        wb.bench(served["resnet"])
    for bad, message in [("cat.jpg", "bytes of an image file"), (files[0][:2000], "cannot be read")]:
        with pytest.raises(wb.ModelError, match=message):
            served["resnet"].infer(bad)


def test_the_repository_needs_no_framework_and_passes_lint(imported):
    assert not wb.lint(imported)
    for file in imported.path.glob("*/1/*.py"):
        assert not any(f"import {name}" in file.read_text() for name in ("torch", "transformers", "workbench"))


def test_a_second_add_changes_nothing_and_needs_no_framework_or_network(imported):
    def state():
        return {file: file.stat().st_mtime_ns for file in imported.path.rglob("*") if "__pycache__" not in file.parts}

    before = state()
    script = f"""
import sys, workbench as wb
print(wb.Repository({str(imported.path)!r}).add("embed", "hf://{NAMES["embed"]}").name, "torch" in sys.modules)
"""
    for offline in ("0", "1"):
        done = subprocess.run(
            [sys.executable, "-c", script], capture_output=True, env=os.environ | {"HF_HUB_OFFLINE": offline}
        )
        assert done.stdout == b"1 False\n", done.stderr
    assert state() == before


def test_tokenizers_1_gives_the_same_answers(imported, served, tmp_path):
    install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--no-deps", "--python", sys.executable]
    subprocess.run([*install, "--target", tmp_path / "site", "tokenizers>=1"], check=True)
    script = f"""
import json, tokenizers, workbench as wb
assert tokenizers.__version__.startswith("1.")
texts = {TEXTS!r}
with wb.serve({str(imported.path)!r}, models=["people", "rerank"], arguments={zoo.FAST}) as server:
    client = wb.connect(server.http_url)
    entities = client["people"].map(texts).text("entities").tolist()
    scores = client["rerank"].map(text="Where?", text_pair=texts)["score"].tolist()
print(json.dumps([entities, scores, wb.examples.tokenize(texts)]))
"""
    (tmp_path / "script.py").write_text(script)
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, env=os.environ | {"PYTHONPATH": path}
    )
    assert done.returncode == 0, done.stderr.decode()
    entities, scores, tokens = json.loads(done.stdout)
    assert entities == served["people"].map(TEXTS).text("entities").tolist()
    np.testing.assert_allclose(scores, served["rerank"].map(text="Where?", text_pair=TEXTS)["score"], atol=1e-5)
    assert tokens == wb.examples.tokenize(TEXTS)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("hf://distilbert/distilgpt2", wb.ConfigError, "GPT2LMHeadModel, and whole ensembles are made for"),
        ("hf://distilbert/no-such-model", wb.NotFoundError, "Check the name"),
        ("hf://a/b/c", wb.InputError, "hf://OWNER/NAME"),
        ("hf://Xenova/all-MiniLM-L6-v2", wb.ConfigError, "BertModel"),
    ],
)
def test_what_cannot_be_imported_says_what_to_do(repo, source, error, message):
    with pytest.raises(error, match=message):
        repo.add("model", source)
    assert not list(repo)
