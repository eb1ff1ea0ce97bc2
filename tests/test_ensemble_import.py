"""Importing pipelines and saved folders, on tiny models with random weights."""

import json
import string
import sys

import hypothesis
import numpy as np
import pytest
import sentence_transformers
import tokenizers
import torch
import transformers
import zoo
from hypothesis import strategies

import workbench as wb
from workbench.importers.steps import token_spans

LETTERS = [*string.ascii_letters, *"éß東.,!"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "##ing", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXTS = ["the King of Spain, singing", "Straße!", "", "the " * 99]


def tokenizer(**options):
    return transformers.BertTokenizer({word: number for number, word in enumerate(WORDS)}, **options)


def network(head, seed=0, **options):
    torch.manual_seed(seed)
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=48, initializer_range=0.3, **SMALL)
    config.update(options)
    return getattr(transformers, head)(config).eval()


def classifier(seed=0, classes=("bad", "so-so", "good"), **options):
    model = network("BertForSequenceClassification", seed, id2label=dict(enumerate(classes)), **options)
    return transformers.pipeline("text-classification", model=model, tokenizer=tokenizer())


def answers(repo, name):
    with wb.serve(repo, models=[name], arguments=zoo.FAST) as server, wb.connect(server.http_url) as client:
        return client[name].map(TEXTS).to_pandas()


def assert_like_pipeline(table, pipeline):
    expected = pipeline(TEXTS, truncation=True, max_length=48)
    assert table["label"].tolist() == [answer["label"] for answer in expected]
    np.testing.assert_allclose(table["score"], [answer["score"] for answer in expected], atol=1e-5)


def files(repo):
    return {file: file.read_bytes() for file in repo.path.rglob("*") if file.is_file() and file.suffix != ".pyc"}


def test_the_life_of_a_fine_tuned_model(repo, tmp_path):
    first = classifier(problem_type="multi_label_classification")
    first.save_pretrained(tmp_path / "saved")
    assert repo.add("mood", tmp_path / "saved", max_batch_size=8) == repo.path / "mood/1"
    assert {repo[name].max_batch_size for name in repo} == {8}
    repo.add("mood_network", instances=2, overwrite=True)
    before = files(repo)
    repo.add("mood", tmp_path / "saved")
    assert files(repo) == before

    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.http_url) as client:
        assert_like_pipeline(client["mood"].map(TEXTS).to_pandas(), first)
        second = classifier(seed=1)
        second.model.train()
        assert repo.add("mood", second).name == repo.add("mood", second).name == "2"
        assert second.model.training
        second.model.eval()
        assert_like_pipeline(client.load("mood").map(TEXTS).to_pandas(), second)
    assert repo["mood_network"].instance_group[0].count == 2

    before = files(repo)
    with pytest.raises(wb.ExistsError, match="overwrite=True"):
        repo.add("mood", classifier(classes=("sad", "calm", "glad")))
    with pytest.raises(wb.ConfigError, match="it is a step of 'mood'"):
        repo.remove("mood_network", version=2)
    assert files(repo) == before

    repo.remove("mood", version=2)
    assert [repo.versions(name) for name in repo] == [[1]] * 4
    assert_like_pipeline(answers(repo, "mood"), first)
    repo.add("mood", classifier(classes=("sad", "calm", "glad")), overwrite=True)
    with pytest.raises(wb.ConfigError, match="version 1 cannot answer again"):
        repo.remove("mood", version=2)

    repo.remove("mood")
    assert not list(repo)


@pytest.mark.parametrize("option", [{"add_special_tokens": False}, {"truncation": "only_second"}])
def test_a_way_to_tokenize_that_would_be_lost_is_refused(repo, option):
    model = network("BertForSequenceClassification")
    with pytest.raises(wb.ConfigError, match=f"option {next(iter(option))}="):
        repo.add("mood", transformers.pipeline("text-classification", model=model, tokenizer=tokenizer(), **option))


def test_a_step_never_takes_the_place_of_another_model(repo):
    repo.add("mood_network", wb.examples.path("add.onnx"))
    before = files(repo)
    with pytest.raises(wb.ExistsError, match="another model has that name"):
        repo.add("mood", classifier(), overwrite=True)
    assert files(repo) == before


def test_pooling_dense_layers_prompts_and_length_come_from_the_models_files(repo, tmp_path):
    modules = sentence_transformers.sentence_transformer.modules
    network("BertModel").save_pretrained(tmp_path / "bert")
    tokenizer().save_pretrained(tmp_path / "bert")
    layers = [
        modules.Transformer(str(tmp_path / "bert"), max_seq_length=20),
        modules.Pooling(32, "max"),
        modules.Dense(32, 8),
    ]
    embedder = sentence_transformers.SentenceTransformer(
        modules=layers, prompts={"q": "the q "}, default_prompt_name="q"
    )
    embedder.save(str(tmp_path / "saved"), create_model_card=False)
    repo.add("embed", tmp_path / "saved")
    np.testing.assert_allclose(np.stack(answers(repo, "embed")["embedding"]), embedder.encode(TEXTS), atol=1e-5)


def test_a_pipelines_way_of_joining_tokens_is_kept(repo):
    model = network("BertForTokenClassification", id2label=dict(enumerate(["O", "B-PER", "I-PER", "PLACE"])))
    options = {"tokenizer": tokenizer(model_max_length=48, do_lower_case=False), "aggregation_strategy": "average"}
    pipeline = transformers.pipeline("token-classification", model=model, **options)
    repo.add("tags", pipeline)
    given = [
        [(each["label"], each["start"], each["end"]) for each in json.loads(row)]
        for row in answers(repo, "tags")["entities"]
    ]
    assert given == [[(each["entity_group"], each["start"], each["end"]) for each in row] for row in pipeline(TEXTS)]
    assert any(given)


def test_a_model_that_reads_its_padding_takes_one_row_at_a_time(repo):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_positions=48, n_embd=32, n_layer=1, n_head=2, initializer_range=0.3
    )
    model = transformers.GPT2ForSequenceClassification(config).eval()
    pipeline = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer())
    with pytest.warns(wb.WorkbenchWarning, match="batching is off"):
        repo.add("decoder", pipeline)
    assert_like_pipeline(answers(repo, "decoder"), pipeline)


def test_an_export_that_differs_from_its_pipeline_is_refused(repo):
    class Unsteady(transformers.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, token_type_ids, **options):
            outputs = super().forward(input_ids, attention_mask, token_type_ids, **options)
            if input_ids.shape[1] < 5:
                outputs.logits = -outputs.logits
            return outputs

    pipeline = classifier()
    pipeline.model.__class__ = Unsteady
    with pytest.raises(wb.ConfigError, match="its export differs from the original"):
        repo.add("mood", pipeline)
    assert not list(repo)


@pytest.fixture
def folder(tmp_path):
    classifier().save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("file", ["config.json", "modules.json"])
def test_a_folders_own_code_is_never_run(repo, folder, file):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\nclass Own: pass")
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModel": "own.Own"}}
    content = config if file == "config.json" else [{"idx": 0, "name": "0", "path": "", "type": "own.Own"}]
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(wb.ConfigError, match=r"needs code of its own \(own.Own\)"):
        repo.add("mood", folder)
    assert not (folder / "ran").exists()


def test_a_folder_that_lacks_its_head_or_its_vocabulary_is_refused(repo, folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(wb.ConfigError, match=r"tokenizer\.save_pretrained"):
        repo.add("mood", folder)
    config = (folder / "config.json").read_text()
    network("BertModel").save_pretrained(folder)
    (folder / "config.json").write_text(config)
    with pytest.raises(wb.ConfigError, match="would be random"):
        repo.add("mood", folder)


def test_a_missing_extra_gives_the_command(repo, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(wb.SetupError, match=r"pip install '\.\[hf\]'"):
        repo.add("mood", folder)


def test_a_gated_model_says_how_to_get_access(repo, monkeypatch):
    import huggingface_hub

    def refuse(*_, **__):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(wb.SetupError, match=r"Accept its terms at https://huggingface.co/a/b, then log in"):
        repo.add("mood", "hf://a/b")


PIECES = [*"aBéÉßİ東京🙂.-\u2019 \t\n\x00\u200d\u0301\ufffd한", "the", "ing", "[SEP]", "[UNK]", "x" * 101]


@pytest.mark.parametrize("lowercase", [True, False])
def test_spans_that_are_worked_out_equal_those_of_tokenizers(lowercase):
    description = tokenizer(do_lower_case=lowercase).backend_tokenizer.to_str()
    encoder = tokenizers.Tokenizer.from_str(description)
    told, worked_out = (token_spans.Locator(json.loads(description), encoder) for _ in range(2))
    worked_out.has_offsets = False

    @hypothesis.given(strategies.lists(strategies.sampled_from(PIECES), max_size=12).map("".join))
    def check(text):
        row = encoder.encode(text)
        assert worked_out.spans(text, row) == told.spans(text, row)

    check()
