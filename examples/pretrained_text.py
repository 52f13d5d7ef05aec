"""A Hugging Face sentiment model gets a Bayesian head, and keeps its accuracy.

Its inputs are keywords, so `x` is the tokenizer's dict. The reviews are made from templates.
It needs the `pretrained` extra, and downloads 270 MB of weights.
"""

from itertools import product

import pyro
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import pyrobnn
from pyrobnn import evaluation, guides, likelihoods, priors

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SUBJECTS = ["The plot", "The acting", "This film", "Its ending", "The music"]
VERDICTS = [
    ["was dull", "is a mess", "never comes alive", "left me cold", "could not be worse"],
    ["was superb", "is a delight", "never drags", "moved me", "could not be better"],
]

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
net = AutoModelForSequenceClassification.from_pretrained(NAME).eval()


def encoded(texts):
    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    return {name: tokens[name] for name in ("input_ids", "attention_mask")}


def reviews(subjects):
    rows = [(f"{s} {v}.", label) for s, label in product(subjects, (0, 1)) for v in VERDICTS[label]]
    return encoded([text for text, _ in rows]), torch.tensor([label for _, label in rows])


(x, y), (x_test, y_test) = reviews(SUBJECTS[:3]), reviews(SUBJECTS[3:])
with torch.no_grad():
    accuracy = (net(**x_test).logits.argmax(-1) == y_test).float().mean()
print(f"pretrained: accuracy {accuracy:.3f}")

# Whatever needs no gradient stays as it is; the two layers of the head become random.
net.distilbert.requires_grad_(False)
model = pyrobnn.BNN(net, priors.Pretrained(), likelihoods.Categorical())
guide = guides.AutoMeanField(model, estimator="local", init_scale=0.005)
svi = pyrobnn.SVI(model, guide, pyro.optim.Adam({"lr": 1e-4}), compile=False)
svi.fit(x, y, batch_size=10, epochs=5)
posterior = guide.posterior()

prediction = posterior.predict(x_test, num_samples=30)
print(f"Bayesian: accuracy {evaluation.accuracy(prediction, y_test):.3f}")
texts = ["The acting was superb.", "It has two halves, and some dialogue."]
doubts = posterior.predict(encoded(texts), num_samples=30)
for text, probs, doubt in zip(texts, doubts.probs, doubts.epistemic, strict=True):
    print(f"{text:40} P(positive) {probs[1]:.3f}, epistemic {doubt:.1e} nats")
