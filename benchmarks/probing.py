"""The evidence for part-of-speech tags, given a pretrained encoder's features and random ones."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer

from benchmarks.common import header, remembered, row
from benchmarks.treebank import sentences
from pyrobnn import selection

ENCODER, SENTENCES = "distilbert/distilbert-base-uncased", 200


@torch.no_grad()
def encoded(encoder: Any, texts: list[list[str]]) -> Tensor:
    """The last layer's state at each word's first piece."""
    tokenizer, found = AutoTokenizer.from_pretrained(ENCODER), []
    for words in texts:
        pieces = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        first = [pieces.word_ids().index(word) for word in range(len(words))]
        found.append(encoder.eval()(pieces["input_ids"]).last_hidden_state[0, first])
    return torch.cat(found)


def measure() -> dict[str, Any]:
    torch.manual_seed(0)
    train = sentences("train")
    chosen = [train[index] for index in torch.randperm(len(train))[:SENTENCES]] + sentences("dev")
    texts, tags = [words for words, _ in chosen], torch.tensor([t for _, ts in chosen for t in ts])
    words, rows = [w.lower() for text in texts for w in text], sum(map(len, texts[:SENTENCES]))
    vectors = {word: torch.randn(768) for word in sorted(set(words))}
    features = {
        "DistilBERT": encoded(AutoModel.from_pretrained(ENCODER), texts),
        "DistilBERT, untrained": encoded(
            AutoModel.from_config(AutoConfig.from_pretrained(ENCODER)), texts
        ),
        "a random vector for each word": torch.stack([vectors[word] for word in words]),
        "noise": torch.randn(len(words), 768),
    }
    tables = {name: table[:rows] for name, table in features.items()}
    options = {"epochs": 60, "batch_size": 512, "num_updates": 12, "burn_in": 0, "progress": False}
    ranking = selection.probe(tables, tags[:rows], **options)
    results = []
    for (name, hidden), fit in ranking.fits.items():
        hits = fit.model.net.module(features[name][rows:]).argmax(-1) == tags[rows:]
        results.append([name, hidden, fit.log_evidence / rows, float(hits.float().mean())])
    return {"rows": rows, "results": results}


if __name__ == "__main__":
    torch.set_num_threads(1)
    measured = remembered("probing", measure)
    header(f"Features of {measured['rows']:,} words", "Probe", "Evidence per word", "Accuracy")
    for label, widths, evidence, accuracy in measured["results"]:
        row(
            label,
            f"{widths[0]} units" if widths else "linear",
            f"{evidence:.3f}",
            f"{accuracy:.1%}",
        )
