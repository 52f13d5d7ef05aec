"""Bayesian LoRA on CLINC150, beside plain fine-tuning and temperature scaling.

    python -m benchmarks.lora [validation]

It needs the `peft` extra, and downloads 90 MB of weights. With `validation` it scores the
validation rows, on which the settings were chosen, and not the test rows.
"""

import sys
import time

import pandas as pd
import pyro
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import pyrobnn
from benchmarks.common import RESULTS, data_file, header, remembered, row
from pyrobnn import evaluation, guides, likelihoods, priors, selection

BASE = "sentence-transformers/all-MiniLM-L6-v2"
EPOCHS, RATE, DRAWS = 4, 3e-3, 32
SCALE = 0.01  # of 0.1, 0.03 and 0.01, the best for Laplace on 320 validation rows
LAPLACE = {"num_steps": 0, "information": "sampled", "compile": False, "seed": 0}
FOLDER = RESULTS / "lora"

tokenizer = AutoTokenizer.from_pretrained(BASE)
requests = pd.read_csv(data_file("text/clinc150.csv.gz"))
is_known = requests.intent != "oos"
requests["labels"] = requests.intent.where(is_known).astype("category").cat.codes.astype(int)


def loader(split, known=True, shuffle=False):
    """Batches of requests of about one length, which spares most of the padding."""
    rows = requests[(requests.split == split) & (is_known == known)]
    tokens = tokenizer(list(rows.text))["input_ids"]
    items = [
        {"input_ids": own, "labels": max(label, 0)}
        for own, label in zip(tokens, rows.labels, strict=True)
    ]
    order = sorted(torch.randperm(len(items)).tolist(), key=lambda index: len(tokens[index]))
    collate = DataCollatorWithPadding(tokenizer)
    batches = [[items[i] for i in part] for part in torch.tensor(order).split(32)]
    return DataLoader(batches, batch_size=None, shuffle=shuffle, collate_fn=collate)


def adapted():
    torch.manual_seed(0)
    base = AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=150)
    config = LoraConfig(
        task_type="SEQ_CLS",
        r=8,
        lora_alpha=16,
        target_modules=["query", "value"],
        layers_to_transform=[3, 4, 5],
    )
    return get_peft_model(base, config)


def fine_tuned():
    net, path = adapted(), FOLDER / "adapters.pt"
    trained = {name: p for name, p in net.named_parameters() if p.requires_grad}
    if not path.exists():
        batches, optimiser = loader("train", shuffle=True), torch.optim.AdamW(trained.values())
        decay = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, EPOCHS * len(batches))
        for batch in (batch for _ in range(EPOCHS) for batch in batches):
            optimiser.zero_grad()
            net.train()(**batch).loss.backward()
            optimiser.step()
            decay.step()
        FOLDER.mkdir(parents=True, exist_ok=True)
        torch.save(trained, path)
    net.load_state_dict(torch.load(path), strict=False)
    return net.eval()


def kept(name, model, fit):
    path = FOLDER / f"{name}.safetensors"
    if not path.exists():
        fit().save(path)
    return pyrobnn.load(path, model)


def plain():
    model = pyrobnn.BNN(fine_tuned(), likelihood=likelihoods.Categorical(), only=[])
    return pyrobnn.Posterior.from_model(model)


def tempered():
    return evaluation.temperature_scaled(plain(), loader("val"))


def adapters(prior):
    return pyrobnn.BNN(fine_tuned(), prior, likelihoods.Categorical())


def laplace_by_evidence():
    model, batches = adapters(priors.Normal(1.0)), loader("train", shuffle=True)
    return kept(
        "laplace", model, lambda: selection.learn_prior(model, batches, **LAPLACE).posterior
    )


def laplace_by_validation():
    model, options = adapters(priors.Pretrained(SCALE)), dict(LAPLACE)
    laplace = pyrobnn.Laplace(model, information=options.pop("information"))
    return kept(
        "laplace_near", model, lambda: laplace.fit(loader("train", shuffle=True), **options)
    )


def mean_field(name, prior, rate):
    model = adapters(prior)

    def fit():
        guide = guides.AutoMeanField(model, "local")
        optim = pyro.optim.Adam(lambda name: {"lr": 1e-2 if "rho" in name else rate})
        svi = pyrobnn.SVI(model, guide, optim, compile=False)
        svi.fit(loader("train", shuffle=True), epochs=2, seed=0)
        return guide.posterior()

    return kept(name, model, fit)


def guide_with_a_wide_prior():
    return mean_field("mean_field", priors.Normal(1.0), 1e-3)


def guide_near_the_adapters():
    return mean_field("mean_field_near", priors.Pretrained(SCALE), 1e-4)


def scores(method, split):
    start, posterior = time.perf_counter(), method()
    fitted, batches = time.perf_counter(), loader(split)
    known, unknown = (
        posterior.predict(own, num_samples=DRAWS, seed=0, compile=False)
        for own in (batches, loader(split, known=False))
    )
    doubts = ["total", *["epistemic"] * (known.num_samples > 1)]
    return {
        **evaluation.scores(known, batches),
        **{kind: evaluation.ood_auroc(known, unknown, kind) for kind in doubts},
        "seconds": [fitted - start, time.perf_counter() - fitted],
    }


if __name__ == "__main__":
    split = "val" if "validation" in sys.argv else "test"
    names = ("accuracy", "log_likelihood", "calibration_error", "total", "epistemic")
    header("Method", "Accuracy", "Log-likelihood", "Calibration", "ROC, entropy", "ROC, epistemic")
    bayesian = laplace_by_evidence, laplace_by_validation, guide_with_a_wide_prior
    for method in (plain, tempered, *bayesian, guide_near_the_adapters):
        name = method.__name__
        found = remembered(f"lora/{name}-{split}", lambda method=method: scores(method, split))
        row(name, *(f"{found[score]:.3f}" if score in found else "" for score in names))
