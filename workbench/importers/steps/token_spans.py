"""Where each token lies in its text."""

import string
import unicodedata
from typing import Any

Span = tuple[int, int]
_CHINESE = [(0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x2A6DF), (0x2A700, 0x2B81F)]
_CHINESE += [(0x2B920, 0x2CEAF), (0x2F800, 0x2FA1F)]
_NEEDS_OFFSETS = "tokenizers 1.x does not say where a token lies in its text. Run: pip install 'tokenizers<1'"


class Locator:
    """tokenizers 0.2x gives each token's place. 1.x does not, so for BERT's kind of tokenizer it is worked out."""

    def __init__(self, description: dict[str, Any], tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.prefix = description["model"].get("continuing_subword_prefix")
        self.unknown = description["model"].get("unk_token")
        self.added = {token["content"] for token in description["added_tokens"]}
        self.normalizer = description["normalizer"] or {}
        self.has_offsets = hasattr(tokenizer.encode(""), "offsets")
        kinds = [(description[part] or {}).get("type") for part in ("normalizer", "pre_tokenizer", "model")]
        if not self.has_offsets and kinds != ["BertNormalizer", "BertPreTokenizer", "WordPiece"]:
            raise RuntimeError(_NEEDS_OFFSETS)

    def spans(self, text: str, row: Any) -> list[tuple[int, int, int]]:
        """For each token: its start, its end, and 1 if it goes on with a word. Markers and padding get -1, -1, 0."""
        tokens = [self.tokenizer.id_to_token(number) for number in row.ids]
        places: list[Span | None]
        if self.has_offsets:
            marked = zip(row.offsets, row.special_tokens_mask, strict=True)
            places = [None if is_marker else place for place, is_marker in marked]
        else:
            length = sum(row.attention_mask)
            places = [None, *self._align(text, tokens[1 : length - 1])]  # between [CLS] and [SEP]
            places += [None] * (len(tokens) - len(places))

        spans = []
        for token, place in zip(tokens, places, strict=True):
            spans.append((-1, -1, 0) if place is None else (*place, int(self._goes_on(token, text, *place))))
        return spans

    def _goes_on(self, token: str, text: str, start: int, end: int) -> bool:
        """As transformers judges it, so that the words are its words."""
        if token == self.unknown:
            return False
        if self.prefix:
            return len(token) != end - start
        return start > 0 and " " not in text[start - 1 : start + 1]

    def _align(self, text: str, tokens: list[str]) -> list[Span]:
        """Walk along the normalized text, in which each token that is not unknown spells itself."""
        origins = []
        characters = []
        for place, character in enumerate(text):
            for normalized in self._normalized(character):
                origins.append(place)
                characters.append(normalized)
        plain = "".join(characters)

        places = []
        end = 0
        for token in tokens:
            start = end
            while plain[start : start + 1] == " ":
                start += 1
            spelling = token.removeprefix(self.prefix)
            if token in self.added and text.startswith(token, origins[start]):
                end = start + sum(len(self._normalized(character)) for character in token)
            elif token == self.unknown:
                end = _end_of_word(plain, start)
            elif plain.startswith(spelling, start):
                end = start + len(spelling)
            else:
                raise RuntimeError(f"the token {token!r} was not found. {_NEEDS_OFFSETS}")
            places.append((origins[start], origins[min(end, len(origins)) - 1] + 1))
        return places

    def _normalized(self, character: str) -> str:
        options = self.normalizer
        is_control = unicodedata.category(character) in ("Cc", "Cf", "Co") and character not in "\t\n\r"
        if options["clean_text"] and (is_control or character == "\ufffd"):
            return ""
        if character.isspace():
            return " "
        text = character
        if options["handle_chinese_chars"] and any(low <= ord(character) <= high for low, high in _CHINESE):
            text = f" {character} "
        if options["lowercase"] if options["strip_accents"] is None else options["strip_accents"]:
            text = "".join(part for part in unicodedata.normalize("NFD", text) if unicodedata.category(part) != "Mn")
        return text.lower() if options["lowercase"] else text


def _end_of_word(plain: str, start: int) -> int:
    """A word is one punctuation mark, or all up to the next mark or space."""
    end = start
    while end < len(plain) and plain[end] != " " and not _is_punctuation(plain[end]):
        end += 1
    return max(end, start + 1)


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")
