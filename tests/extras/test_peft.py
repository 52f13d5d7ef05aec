from pathlib import Path

import peft
import pyro
import pytest
import torch
import transformers
from safetensors import safe_open
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import pyrobnn
from pyrobnn import BNN, SVI, evaluation, guides, likelihoods, priors, selection

pytestmark = pytest.mark.extras

QUIET = {"progress": False, "compile": False}


def adapted(seed=0, dtype=torch.float32):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = transformers.BertConfig(
            vocab_size=4000, num_hidden_layers=1, initializer_range=0.3, **sizes
        )
        base = transformers.BertForSequenceClassification(config).bfloat16().to(dtype)
        lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
        return peft.get_peft_model(base, lora).eval()


def model_of(net, **options):
    return BNN(net, priors.Normal(1.0), likelihoods.Categorical(), **options)


def batches(shuffle=False):
    """The label is the second token."""
    found = []
    for length in (3, 4, 5, 3):
        ids = torch.randint(2, (16, length), generator=torch.Generator().manual_seed(length)) + 5
        mask = (torch.arange(length) < 2 + torch.arange(16)[:, None] % 4).long()
        found.append({"input_ids": ids, "attention_mask": mask, "labels": ids[:, 1] - 5})
    return DataLoader(found, None, shuffle)


def by_guide(model, **options):
    svi = SVI(model, guides.AutoMeanField(model, "local"), pyro.optim.Adam({"lr": 0.03}))
    svi.fit(batches(True), epochs=25, **QUIET, **options)
    return svi.posterior()


FITS = {
    "laplace": lambda m: pyrobnn.Laplace(m).fit(
        batches(True), epochs=25, learning_rate=0.05, **QUIET
    ),
    "evidence": lambda m: (
        selection.learn_prior(
            m,
            batches(True),
            epochs=25,
            learning_rate=0.05,
            num_updates=1,
            information="sampled",
            **QUIET,
        ).posterior
    ),
    "guide": by_guide,
}


@pytest.mark.parametrize("fit", FITS)
def test_adapters_learn_and_the_base_is_neither_copied_nor_saved(fit, tmp_path):
    net, path = adapted(), tmp_path / "adapters"
    before = {name: value.clone() for name, value in net.state_dict().items()}
    posterior = FITS[fit](model_of(net))
    prediction = posterior.predict(batches(), num_samples=20, seed=0)
    assert evaluation.accuracy(prediction, batches()) > 0.9
    assert_close(net.state_dict(), before)
    base = {p.data_ptr() for p in net.parameters() if not p.requires_grad}
    for held in (posterior.model.parameters(), posterior._frozen.tensors.values()):
        assert base <= {tensor.data_ptr() for tensor in held}
    posterior.save(path)
    assert not [name for name in safe_open(path, "pt").keys() if "word_embeddings" in name]  # noqa: SIM118
    assert path.stat().st_size < 40_000  # the base has 300 kB
    loaded = pyrobnn.load(path, model_of(adapted()))
    assert_close(loaded.predict(batches(), num_samples=20, seed=0).probs, prediction.probs)
    with pytest.raises(ValueError, match=r"another base network.*word_embeddings"):
        pyrobnn.load(path, model_of(adapted(seed=1)))


def test_with_a_frozen_laplace_is_bayesian_linear_regression():
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["0"])
    net = peft.get_peft_model(nn.Sequential(nn.Linear(4, 1)), config).double()
    layer, x, y = net.base_model.model[0], torch.randn(20, 4).double(), torch.randn(20).double()
    layer.lora_A.requires_grad_(False)
    features, rest = 3 * layer.lora_A["default"](x), y - net(x).detach()[:, 0]
    covariance = (features.T @ features / 0.25 + torch.eye(2)).inverse()
    model = BNN(net, priors.Normal(1.0), likelihoods.Gaussian(0.5))
    for information in ("ggn", "sampled"):
        posterior = pyrobnn.Laplace(model, information=information).fit(
            x, y, learning_rate=0.05, **QUIET
        )
        mean, variance = posterior.output_moments(x)
        assert_close(
            mean[:, 0],
            y - rest + features @ covariance @ features.T @ rest / 0.25,
            atol=1e-4,
            rtol=0,
        )
        assert_close(variance.flatten(), (features @ covariance * features).sum(1))


def test_a_half_precision_base_stays_so_and_gives_the_same_posterior():
    narrow, wide = (model_of(adapted(dtype=dtype)) for dtype in (torch.bfloat16, torch.float32))
    assert narrow.net.module.get_input_embeddings().weight.dtype == torch.bfloat16
    with torch.no_grad():
        for name in wide.net.priors:
            narrow.net.module.get_parameter(name).copy_(wide.net.module.get_parameter(name))
    fits = (
        pyrobnn.Laplace(m).fit(batches(True), epochs=1, seed=0, **QUIET) for m in (narrow, wide)
    )
    assert_close(*(fit.predict(batches(), num_samples=4, seed=0).probs for fit in fits))


def test_a_changed_base_is_noticed_unless_it_was_copied():
    net = adapted()
    nn.init.normal_(
        net.base_model.model.bert.encoder.layer[0].attention.self.query.lora_B["default"].weight
    )
    shared, copied = (
        guides.AutoMeanField(model_of(net, share_frozen=flag)).posterior(batches())
        for flag in (None, False)
    )
    wanted = copied.predict(batches(), num_samples=2, seed=0).probs
    net.merge_and_unload()
    with pytest.raises(ValueError, match="changed since the fit"):
        shared.predict(batches())
    assert_close(copied.predict(batches(), num_samples=2, seed=0).probs, wanted)


def test_checkpoints_leave_out_the_base_too(tmp_path):
    def fit(net, path, **options):
        model = model_of(net, **options)
        svi = SVI(model, guides.AutoMeanField(model))
        return svi.fit(batches(True), epochs=1, checkpoint=tmp_path / path, **QUIET).losses

    assert fit(adapted(), "small") == fit(adapted(), "small")
    assert fit(adapted(), "whole", share_frozen=False) == fit(adapted(), "whole")
    assert (tmp_path / "small").stat().st_size < 60_000
    with pytest.raises(ValueError, match="another base network"):
        fit(adapted(seed=1), "small")
    for _ in range(2):
        pyrobnn.Ensemble(model_of(adapted()), 2).fit(
            batches(True), epochs=1, checkpoint=tmp_path / "folder", **QUIET
        )
    assert sum(file.stat().st_size for file in Path(tmp_path / "folder").iterdir()) < 100_000


def test_linearised_adapters_export_for_any_rows_and_length():
    posterior = pyrobnn.Laplace(model_of(adapted())).fit(batches(True), epochs=1, **QUIET)
    module, given = posterior.as_module(3, 0), [*batches()]
    inputs = [
        {n: batch[n][:rows] for n in ("input_ids", "attention_mask")}
        for batch, rows in zip(given, (6, 1, 9), strict=False)
    ]
    free = {name: dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC) for name in inputs[0]}
    program = torch.export.export(module, (inputs[0],), dynamic_shapes=(free,))
    session = torch.onnx.export(program)
    for x in inputs:
        wanted = posterior.predict(x, num_samples=3, seed=0).probs
        assert_close(program.module()(x)["probs"], wanted)
        assert_close(session(x)[-1], wanted)
