"""Select the sacreBLEU tokeniser that a target language needs."""

import re
from collections import Counter
from collections.abc import Sequence

from sacrebleu.metrics import BLEU

from seqlab.errors import SeqlabError

_DEFAULT_TOKENIZER = "13a"
# sacreBLEU knows only the bare language codes, and would silently split zh-CN at spaces.
_TOKENIZERS_BY_LANGUAGE = {
    **dict.fromkeys(["zh", "zho", "chi", "cmn", "yue", "chinese"], "zh"),
    **dict.fromkeys(["ja", "jp", "jpn", "japanese"], "ja-mecab"),
    **dict.fromkeys(["ko", "kor", "korean"], "ko-mecab"),
    # These languages put no spaces between words, and sacreBLEU can only split them into characters.
    **dict.fromkeys(["th", "tha", "thai", "lo", "lao", "km", "khm", "khmer", "my", "mya", "bur", "burmese"], "char"),
    **dict.fromkeys(["bo", "bod", "tib", "tibetan", "dz", "dzo", "dzongkha", "shn", "shan"], "char"),
}
# By tokeniser, the pattern of its script, and the fraction of a text's letters above which the text has that script.
# Japanese also uses Han, so it comes first.
_SCRIPTS_BY_TOKENIZER = {
    "ja-mecab": ("[\u3040-\u30ff]", 0.1),
    "ko-mecab": ("[\uac00-\ud7af]", 0.2),
    "zh": ("[\u3400-\u9fff]", 0.2),
    # Thai, Lao, Tibetan and Myanmar; Khmer; the Tai scripts; Balinese; Yi; Javanese.
    "char": ("[\u0e00-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\ua000-\ua48f\ua980-\ua9df]", 0.2),
}
_MAX_OTHER_SCRIPT_FRACTION = 0.1  # Up to this fraction, references in other scripts count as names and quotations.


def select_bleu_tokenizer(requested_name: str | None, language: str | None, references: Sequence[str]) -> str:
    """Return `requested_name`, or else the tokeniser of `language`, or else that of the script of `references`."""
    name = requested_name
    if not name:
        name = _get_language_tokenizer(language)
    if not name:
        name = _infer_script_tokenizer("".join(references))
    try:
        BLEU(tokenize=name)
    except RuntimeError as error:
        raise SeqlabError(
            f"BLEU for this language needs sacreBLEU's {name} tokeniser. "
            f"Install it with: pip install 'sacrebleu[{name[:2]}]'"
        ) from error
    return name


def check_one_tokenizer(language: str | None, references: Sequence[str], split: str) -> None:
    """Raise an error if `language` selects no tokeniser, and the scripts of `references` need different ones."""
    if _get_language_tokenizer(language):
        return
    corpus_tokenizer = _infer_script_tokenizer("".join(references))
    counts = Counter[str]()
    for reference in references:
        if not any(map(str.isalpha, reference)):
            continue
        name = _infer_script_tokenizer(reference)
        if name == "zh" and corpus_tokenizer.endswith("mecab"):  # A Japanese or Korean line may be all Han.
            name = corpus_tokenizer
        counts[name] += 1
    other_count = counts.total() - counts[corpus_tokenizer]
    if other_count > _MAX_OTHER_SCRIPT_FRACTION * counts.total():
        listing = ", ".join(f"{count:,} need {name}" for name, count in counts.most_common())
        raise SeqlabError(
            f"The {split} references mix scripts that need different BLEU tokenisers: {listing}. "
            "Score each language as a separate file, or choose one tokeniser with data.bleu_tokenizer."
        )


def _get_language_tokenizer(language: str | None) -> str | None:
    if language is None:
        return None
    base_language = re.split("[-_]", language)[0]
    return _TOKENIZERS_BY_LANGUAGE.get(base_language.casefold())


def _infer_script_tokenizer(text: str) -> str:
    if text.isascii():
        return _DEFAULT_TOKENIZER
    letter_count = sum(map(str.isalpha, text))
    for name, (pattern, min_fraction) in _SCRIPTS_BY_TOKENIZER.items():
        if len(re.findall(pattern, text)) > min_fraction * letter_count:
            return name
    return _DEFAULT_TOKENIZER
