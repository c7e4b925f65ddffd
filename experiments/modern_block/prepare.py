"""Download the news test set, and translate both test sets with T5. It needs `pip install transformers`.

The news set is WMT22's general test set (Kocmi et al. 2022), and T5 is by Raffel et al. 2020.
"""

from pathlib import Path

import pooch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import seqlab

OUTPUT_DIRECTORY = Path("data/modern_block")
MODEL_NAME = "google-t5/t5-small"
BATCH_SIZE = 32
WMT22_URL = (
    "https://raw.githubusercontent.com/wmt-conference/wmt22-news-systems/20240a2e96a50e823ea8cdf37fd8af52547146e3/txt/"
)
NEWS_FILES = {  # Local name: (path under WMT22_URL, SHA-256).
    "news.en": (
        "sources/generaltest2022.en-de.src.en",
        "4774249b2156cb638009292a6a5280cad7512d78133dd67f249f93701818fa15",
    ),
    "news.A.de": (
        "references/generaltest2022.en-de.ref.A.de",
        "bbe97089c8da4eef4c927eb8ba1530775202717b11bb453705f4940a68c6ea3b",
    ),
    "news.B.de": (
        "references/generaltest2022.en-de.ref.B.de",
        "28810d584d9958da411f092ef916aafbce9aeb4de9757938f7c8646e7ba73e8a",
    ),
}


def translate_lines(lines: list[str], model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Translate English `lines` to German, in batches of similar length, and return them in their original order."""
    sorted_indices = sorted(range(len(lines)), key=lambda index: len(lines[index]))
    translations = [""] * len(lines)
    for start in range(0, len(lines), BATCH_SIZE):
        batch_indices = sorted_indices[start : start + BATCH_SIZE]
        prompts = [f"translate English to German: {lines[index]}" for index in batch_indices]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        max_new_tokens = 2 * inputs.input_ids.shape[1]
        # The beam size and the length penalty are those of T5's paper.
        output_ids = model.generate(**inputs, num_beams=4, length_penalty=0.6, max_new_tokens=max_new_tokens)
        outputs = tokenizer.batch_decode(output_ids, skip_special_tokens=True)
        for index, output in zip(batch_indices, outputs, strict=True):
            translations[index] = output
    return translations


def main() -> None:
    for name, (remote_path, checksum) in NEWS_FILES.items():
        pooch.retrieve(WMT22_URL + remote_path, checksum, name, OUTPUT_DIRECTORY)
    _, multi30k = seqlab.build(["data=multi30k"])
    source_lines = {
        "test": [source for source, _ in multi30k.read("test")],
        "news": (OUTPUT_DIRECTORY / "news.en").read_text("utf-8").removesuffix("\n").split("\n"),
    }
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    model = AutoModelForSeq2SeqLM.from_pretrained(MODEL_NAME)
    for name, lines in source_lines.items():
        translations = translate_lines(lines, model, tokenizer)
        (OUTPUT_DIRECTORY / f"t5.{name}.de").write_text("\n".join(translations) + "\n", "utf-8")


if __name__ == "__main__":
    main()
