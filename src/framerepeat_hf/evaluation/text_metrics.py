"""ROUGE-L between an open answer and its reference, in any script.

It compares words, because a character metric such as chrF scores "woman" 0.82 against "man", and "12" against "2".
"""

import unicodedata

import regex
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer, Tokenizer

# Scripts without spaces between words. Each character is one token, as is standard for Chinese ROUGE.
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD_CHARACTER = r"[\p{L}\p{M}\p{N}]"
_TOKEN = regex.compile(
    rf"[{_WORD_CHARACTER}&&[{_UNSPACED_SCRIPTS}]]\p{{M}}*|[{_WORD_CHARACTER}--[{_UNSPACED_SCRIPTS}]]+", regex.VERSION1
)


class UnicodeTokenizer(Tokenizer):
    """Extends the library's stemming tokenizer, which deletes every non-ASCII character."""

    def __init__(self) -> None:
        self._ascii_tokenizer = DefaultTokenizer(use_stemmer=True)

    def tokenize(self, text: str) -> list[str]:
        text = unicodedata.normalize("NFKC", text).casefold()
        tokens: list[str] = []
        for word in _TOKEN.findall(text):
            tokens += self._ascii_tokenizer.tokenize(word) if word.isascii() else [word]
        # An answer such as "+" has no word.
        return tokens or text.split()


_SCORER = RougeScorer(["rougeL"], tokenizer=UnicodeTokenizer())


def compute_rouge_l(answer: str, reference: str) -> float:
    """Return the F1 score, in [0, 1], of the longest common token subsequence of `answer` and `reference`."""
    return float(_SCORER.score(reference, answer)["rougeL"].fmeasure)
