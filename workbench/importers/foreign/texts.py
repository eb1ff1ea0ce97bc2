"""The tasks on text: classification, reranking, embeddings and token classification."""

from __future__ import annotations

import copy
import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

from ...errors import ConfigError, require
from .. import parts
from .task import Answer, Row, Task, class_names, own_copy, score_function, scores_of

_TEXTS = [
    "Ada Lovelace wrote to Charles Babbage from London, and the Royal Society was delighted.",
    "Dull.",
    "  Zoë's café in São Paulo:\tnaïve, but 好吃 🙂 ",
    "",
]
_FUNCTIONS = {"none": lambda logits: logits, "sigmoid": torch.sigmoid, "softmax": lambda logits: logits.softmax(-1)}
_USUAL = {
    "truncation": (True, False, None, "longest_first"),
    "add_special_tokens": (True,),
    "is_split_into_words": (False,),
}
_LONGEST_TRIAL = 1024  # tokens; attention takes memory with their square


def _batches(how: parts.Tokenizing, tokenizer: Any) -> list[list[Row]]:
    texts = [text for text in _TEXTS if tokenizer(text)["input_ids"]]  # GPT-2's makes nothing of an empty text
    long = " ".join(texts[:2] * (min(how.max_length, _LONGEST_TRIAL) // 16 + 1))
    singles: list[list[Row]] = [[{"text": text} for text in texts], [{"text": long}]]
    pairs: list[list[Row]] = [
        [{"text": first, "text_pair": second} for first, second in zip(texts, texts[1:] + texts[:1], strict=True)],
        [{"text": texts[0], "text_pair": long}],
    ]
    return {"": singles, "optional": [*singles, pairs[0]], "required": pairs}[how.pair]


def _max_length(tokenizer: Any, model: Any, asked: int | None) -> int:
    """The tokenizer's limit, within the positions that the network has."""
    limits = [asked or tokenizer.model_max_length]
    positions = getattr(model.config, "max_position_embeddings", None)
    if positions and positions > 0:
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)  # RoBERTa's positions begin after it
        limits.append(positions if padding is None else positions - padding - 1)
    return int(min(*limits, 2**31 - 1))


def _tokenizing(tokenizer: Any, model: Any, max_length: int | None = None) -> parts.Tokenizing:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"its tokenizer, {type(tokenizer).__name__}, runs only inside transformers. "
            "Serve it from a Python file that calls the pipeline; see docs/backends.md."
        )
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens):  # as transformers makes one when it finds no files
        raise ConfigError("its tokenizer has no vocabulary. Save it beside the model, with tokenizer.save_pretrained.")
    taken = inspect.signature(model.forward).parameters
    has_types = "token_type_ids" in tokenizer.model_input_names and "token_type_ids" in taken
    return parts.Tokenizing(
        tokenizer.backend_tokenizer.to_str(),
        ["input_ids", "attention_mask", "token_type_ids"] if has_types else ["input_ids", "attention_mask"],
        _max_length(tokenizer, model, max_length),
        cuts_left=tokenizer.truncation_side == "left",
        pad_id=tokenizer.pad_token_id or 0,
        pad_token=tokenizer.pad_token or "[PAD]",
        pad_type_id=tokenizer.pad_token_type_id,
    )


def _logits(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    no_cache = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    return model(**inputs, **no_cache, return_dict=True).logits


def _own_pipeline(pipeline: Any, how: parts.Tokenizing) -> Any:
    tokenizer = copy.deepcopy(pipeline.tokenizer)
    tokenizer.model_max_length = how.max_length
    return transformers.pipeline(pipeline.task, model=own_copy(pipeline.model), tokenizer=tokenizer, device="cpu")


def _refuse_options(pipeline: Any) -> None:
    """Of the ways in which a pipeline can be told to tokenize, the step has only the length."""
    given = dict(pipeline._preprocess_params)
    if "tokenizer_params" in given:
        given = {"stride": given["tokenizer_params"]["stride"]}
    for name, value in given.items():
        if name not in ("max_length", "padding") and value not in _USUAL.get(name, ()):
            raise ConfigError(f"the pipeline's option {name}={value!r} cannot be served. Make the pipeline without it.")


def classification(pipeline: Any, scratch: Path) -> Task:
    """A model with one logit gives a score alone."""
    _refuse_options(pipeline)
    how = _tokenizing(pipeline.tokenizer, pipeline.model, pipeline._preprocess_params.get("max_length"))
    how.pair = "optional"
    function = score_function(pipeline)
    own = _own_pipeline(pipeline, how)
    if own.model.config.pad_token_id is None:  # a decoder then refuses a batch, and so could not be traced
        own.model.config.pad_token_id = -1
    classes = class_names(own.model.config)
    before = parts.tokenize(scratch, how)
    batches = _batches(how, own.tokenizer)

    def library(row: Row) -> Answer:
        return {"score" if len(classes) == 1 else "scores": scores_of(own, row, function, truncation=True)}

    def score(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return _FUNCTIONS[function](_logits(model, inputs))

    if len(classes) == 1:
        return Task(before, own.model, score, "score", [1], None, batches, library)
    after = parts.classify(scratch, classes, function)
    return Task(before, own.model, _logits, "logits", [len(classes)], after, batches, library)


def token_classification(pipeline: Any, scratch: Path) -> Task:
    _refuse_options(pipeline)
    how = _tokenizing(pipeline.tokenizer, pipeline.model)
    how.outputs = [*how.outputs, "spans"]
    chosen = getattr(pipeline._postprocess_params.get("aggregation_strategy"), "value", "none")
    aggregation = "simple" if chosen == "none" else chosen
    ignored = pipeline._postprocess_params.get("ignore_labels", ["O"])
    own = _own_pipeline(pipeline, how)
    classes = class_names(own.model.config)

    def library(row: Row) -> Answer:
        found = own(row["text"], aggregation_strategy=aggregation, ignore_labels=ignored)
        return {"entities": [entity | {"label": entity["entity_group"]} for entity in found]}

    before = parts.tokenize(scratch, how)
    after = parts.entities(scratch, classes, aggregation, ignored)
    return Task(before, own.model, _logits, "logits", [-1, len(classes)], after, _batches(how, own.tokenizer), library)


def _transformer_in(model: Any) -> Any:
    found = next((module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)), None)
    if found is None:
        raise ConfigError("it has no transformer in it. Serve it from a Python file; see docs/backends.md.")
    return found


def embedder_of(pipeline: Any) -> Any:
    """A pipeline's weights, with the pooling that is saved where they came from."""
    embedder = require("sentence_transformers", "hf").SentenceTransformer(pipeline.model.name_or_path, device="cpu")
    _transformer_in(embedder).load_state_dict(pipeline.model.state_dict())
    return embedder


def embeddings(embedder: Any, scratch: Path) -> Task:
    """Its pooling, dense layers and scaling are exported with it, so only the embedding leaves a GPU."""
    own = own_copy(embedder)
    how = _tokenizing(own.tokenizer, _transformer_in(own), own.max_seq_length)
    how.prompt = own.prompts.get(own.default_prompt_name) or ""
    size = len(own.encode("size"))
    if how.prompt and not all(getattr(module, "include_prompt", True) for module in own):
        raise ConfigError(
            "its pooling leaves out its prompt (include_prompt=False), which cannot be exported. "
            "Serve it from a Python file that calls its library; see docs/backends.md."
        )

    def embed(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return model(dict(inputs))["sentence_embedding"][:, :size]

    def library(row: Row) -> Answer:
        return {"embedding": own.encode(row["text"])}

    before = parts.tokenize(scratch, how)
    return Task(before, own, embed, "embedding", [size], None, _batches(how, own.tokenizer), library)


def reranking(encoder: Any, scratch: Path) -> Task:
    own = own_copy(encoder)
    network = _transformer_in(own)
    if network.config.num_labels != 1:
        raise ConfigError("it has several classes. Save it with save_pretrained, and add the folder as a classifier.")
    how = _tokenizing(own.tokenizer, network, own.tokenizer.model_max_length)
    how.pair = "required"
    how.keeps_empty_pair = True

    def score(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return own.activation_fn(_logits(model, inputs))

    def library(row: Row) -> Answer:
        return {"score": own.predict([(row["text"], row["text_pair"])])}

    before = parts.tokenize(scratch, how)
    return Task(before, network, score, "score", [1], None, _batches(how, own.tokenizer), library)
