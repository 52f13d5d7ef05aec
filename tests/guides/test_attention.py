from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from safetensors.torch import load_file
from torch import nn
from torch.distributions import kl_divergence

import pyrobnn
from pyrobnn import BNN, ELBO, SVI, evaluation, kernels, likelihoods
from pyrobnn.distributions.attention import Scores
from pyrobnn.guides import AutoAttention, AutoMeanField
from pyrobnn.models import Transformer
from tests.problems import assert_mean, assert_same_mean, mlp

FILE = Path(__file__).parents[1] / "files" / "v1-attention.safetensors"
KINDS = pytest.mark.parametrize("kind", ["gaussian", "dirichlet"])
TOKENS = torch.tensor([[1, 2, 3, 0], [4, 1, 0, 0], [2, 2, 1, 4]])
X, Y = (TOKENS, TOKENS > 0), torch.tensor([0, 1, 1])


def network(kind, **options):
    """The network of tests/files/v1-attention.safetensors. It must not change."""
    sizes = {"num_tokens": 5, "width": 8, "num_heads": 2, "max_length": 6}
    return Transformer(2, attention=kind, **sizes, **options)


def classifier(kind, only=(), **options):
    return BNN(network(kind), likelihood=likelihoods.Categorical(), only=only, **options)


def test_plain_attention_is_torchs_own_encoder_layer():
    net, states = network(None), torch.randn(3, 4, 8)
    block = net.blocks[0]
    theirs = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True)
    theirs.self_attn.in_proj_weight, theirs.self_attn.in_proj_bias = block.project.parameters()
    theirs.self_attn.out_proj, theirs.linear1, theirs.linear2 = block.merge, *block.dense[1::2]
    real = X[1]
    found = block(states, real[:, None, :, None] & real[:, None, None, :])
    torch.testing.assert_close(found[real], theirs(states, src_key_padding_mask=~real)[real])


@given(st.lists(st.booleans(), min_size=2, max_size=6).filter(any), st.floats(0.05, 1))
def test_masked_keys_leave_the_simplex_the_density_and_the_kl(kept, spread):
    kept, values = torch.tensor(kept), torch.randn(len(kept)).double()
    mask = torch.stack([kept, torch.zeros_like(kept)])[None, None]  # the second query is padding
    spread, probs = torch.tensor([spread]).double(), values[kept].softmax(0)
    ones = torch.ones_like(probs)
    exact = {
        "dirichlet": [dist.Dirichlet(c) for c in ((probs / spread**2).clamp(min=0.1), 0.7 * ones)],
        "gaussian": [
            dist.Normal(*p).to_event(1) for p in ((values[kept], spread), (0 * ones, 0.7))
        ],
    }
    for kind, (q, p) in exact.items():
        scores = Scores(kind, values.expand(mask.shape), mask)
        own, prior = scores.posterior(spread), scores.prior(0.7)
        drawn = own.rsample()
        torch.testing.assert_close(kl_divergence(own, prior)[0], kl_divergence(q, p))
        torch.testing.assert_close(own.log_prob(drawn)[0], q.log_prob(drawn[0, 0, 0, kept]))
        assert not scores.weights(drawn)[~mask].any()
        assert float(scores.weights(drawn).sum()) == pytest.approx(1)


def test_dirichlet_weights_have_their_mean_and_variance():
    values = torch.tensor([0.0, 1.0, 2.0]).reshape(1, 1, 1, 3)
    draws = Scores("dirichlet", values, values >= 0).posterior(torch.tensor([0.5])).sample((4000,))
    probs = values.softmax(-1)
    assert_mean(draws, probs)
    assert_mean((draws - probs) ** 2, probs * (1 - probs) / (4 + 1))


@KINDS
def test_without_spread_it_predicts_as_the_plain_network(kind):
    model = classifier(kind)
    posterior = AutoAttention(model, init_spread=1e-4).posterior(X, Y)
    expected = model.net.module(*X).softmax(-1)
    torch.testing.assert_close(
        posterior.predict(X, num_samples=3).probs, expected, atol=1e-4, rtol=0
    )


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("only", [[], ["head.bias"]])
def test_predictions_average_over_the_guides_attention(kind, only):
    model = classifier(kind, only)
    guide = AutoAttention(model, init_spread=1.0, init_scale=1e-6)
    found = guide.posterior(X, Y).predict(X, num_samples=150).means[..., 0]

    def through_pyro():
        replayed = poutine.replay(model, poutine.trace(guide).get_trace(X))
        return poutine.trace(replayed).get_trace(X).nodes["y"]["fn"].probs[:, 0].detach()

    expected = torch.stack([through_pyro() for _ in range(150)])
    assert_same_mean(found, expected)
    assert_same_mean((found - found.mean(0)) ** 2, (expected - expected.mean(0)) ** 2)


@KINDS
def test_the_kl_counts_real_positions_once_for_each_row_of_the_whole_set(kind):
    def kl(x, y, **options):
        torch.manual_seed(1)
        model = BNN(
            network(kind, num_layers=1), None, likelihoods.Categorical(), only=[], **options
        )
        terms = ELBO().terms(
            model, AutoAttention(model), pyrobnn.core.calls.Call((x, y), {}, ()), 1, None
        )
        return terms["attention.0"].item()

    alone = [kl(TOKENS[i : i + 1, :n], Y[:1]) for i, n in enumerate((3, 2, 4))]
    assert kl(X, Y) == pytest.approx(sum(alone), rel=1e-4)
    assert kl(X, Y, num_data=30) == pytest.approx(10 * sum(alone), rel=1e-4)


@KINDS
def test_pyros_own_loss_has_the_same_mean(kind):
    model = classifier(kind, ["head.*"], num_data=6)
    guide = AutoAttention(model, init_spread=0.3)
    losses = (
        torch.tensor([elbo.loss(model, guide, X, Y) for _ in range(60)])
        for elbo in (ELBO(), pyro.infer.Trace_ELBO())
    )
    assert_same_mean(*losses)


@KINDS
def test_a_recorded_graph_learns_what_needs_attention(kind, no_compiler_needed):
    """Each position is tagged with the first token of its row."""
    tokens = torch.randint(2, (120, 4))
    tags = tokens[:, :1].expand(-1, 4)
    model = BNN(network(kind, pool=False, num_layers=1), None, likelihoods.Categorical(), only=[])
    svi = SVI(model, AutoAttention(model), loss=ELBO(kl_weight=0.01), compile=True)
    svi.fit(tokens, tags, num_steps=200, batch_size=40, progress=False)
    assert svi.route != "eager"
    assert evaluation.accuracy(svi.guide.posterior().predict(tokens, num_samples=10), tags) > 0.97


def test_it_is_saved_and_exported_and_an_earlier_file_still_opens(tmp_path):
    model = classifier("dirichlet", ["head.bias"])
    posterior = AutoAttention(model).posterior(X, Y)
    posterior.save(tmp_path / "p")
    loaded = pyrobnn.load(tmp_path / "p", classifier("dirichlet", ["head.bias"]))
    options = {"num_samples": 4, "seed": 0}
    assert loaded.predict(X, **options).means.equal(posterior.predict(X, **options).means)
    exported = posterior.to_arviz(X, Y, num_samples=5, num_prior_samples=2)
    assert set(exported["posterior"]) == {"head.bias", "output"}
    tensors, net = load_file(FILE), network(None)
    net.load_state_dict({name: tensors[f"module0/net.module.{name}"] for name in net.state_dict()})
    assert tensors["source/spreads/attention.0"].tolist() == pytest.approx([1e-4] * 2)
    earlier = pyrobnn.load(FILE, classifier("gaussian")).predict(X, num_samples=2)
    torch.testing.assert_close(earlier.probs, net(*X).softmax(-1), atol=1e-4, rtol=0)


def test_other_methods_refuse_random_attention():
    model = classifier("gaussian")
    for attempt in (
        lambda: AutoMeanField(model)(X, Y),
        lambda: pyrobnn.Ensemble(model, 2).fit(X, Y),
        lambda: pyrobnn.MCMC(kernels.NUTS(model), 1).run(X, Y),
    ):
        with pytest.raises(ValueError, match=r"Use guides\.AutoAttention"):
            attempt()
    with pytest.raises(ValueError, match="no random attention"):
        AutoAttention(BNN(mlp(1, 1)))(torch.zeros(2, 1), torch.zeros(2))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (TOKENS + 1, "from 0 to 4; x has 5"),
        (TOKENS.repeat(1, 2), "max_length=6"),
        ((TOKENS, TOKENS == 0), "Row 2 is all padding"),
        ((TOKENS, X[1][:, :2]), r"mask needs the shape \(3, 4\)"),
    ],
)
def test_bad_sequences_are_named(x, message):
    with pytest.raises(ValueError, match=message):
        classifier(None)(x, Y)
    with pytest.raises(ValueError, match=message):
        pyrobnn.Posterior.from_model(classifier(None)).predict(x)


def test_the_sampled_kl_of_peaked_weights_is_the_exact_one():
    values = torch.tensor([30.0, 0.0, 0.0]).reshape(1, 1, 1, 3)
    scores = Scores("dirichlet", values, values >= 0)
    own, prior = scores.posterior(torch.tensor([0.1])), scores.prior(1.0)
    draws = own.sample((4000,))
    assert_mean(own.log_prob(draws) - prior.log_prob(draws), kl_divergence(own, prior))


@pytest.mark.parametrize(
    ("kind", "prior", "share"), [("dirichlet", 10.0, 1.0), ("gaussian", 0.4, 1.6)]
)
def test_the_fit_has_the_mean_and_the_spread_of_a_brute_force_posterior(kind, prior, share):
    """One row of two positions, each with a target that has three times the prior's precision.

    Dirichlet weights can then be nearly exact. Two Gaussian scores share their σ with their sum,
    which the softmax ignores, so they keep (1 + 3) / (1 + 3 / 2) times the exact variance. The
    prior has 4 times.
    """
    torch.manual_seed(5)  # a network whose two outputs vary about equally
    sizes = {"num_features": 2, "width": 4, "num_heads": 1, "num_layers": 1, "max_length": 2}
    net = Transformer(1, pool=False, attention=kind, attention_prior=prior, **sizes)
    net.requires_grad_(False)
    x = torch.tensor([[[2.0, -1.0], [-1.0, 2.0]]])

    # Importance sampling from the prior. Each copy of the row draws attention of its own.
    trace = poutine.trace(BNN(net, None, likelihoods.Gaussian(1.0), only=[])).get_trace
    from_prior = trace(x.expand(100_000, 2, 2)).nodes["y"]["fn"].mean.reshape(-1, 2)
    noise, y = float(from_prior.std(0).mean()) / 3**0.5, from_prior.mean(0) + from_prior.std(0)
    weights = dist.Normal(from_prior, noise).log_prob(y).sum(1).softmax(0)
    mean = weights @ from_prior
    variance = weights @ (from_prior - mean) ** 2

    # Queries and keys only place the guide. Learning any other weight would change the posterior.
    model = BNN(net, None, likelihoods.Gaussian(noise), only=[])
    project = model.net.module.blocks[0].project.weight.requires_grad_()
    project.register_hook(lambda gradient: gradient * (torch.arange(12) < 8)[:, None])
    guide = AutoAttention(model)
    for rate in (0.05, 0.005):
        svi = SVI(model, guide, pyro.optim.Adam({"lr": rate}), compile=False)
        for _ in range(120):
            svi.step(x.expand(300, 2, 2), y[:, None].expand(300, 2, 1))
    found = guide.posterior().predict(x.expand(10_000, 2, 2), num_samples=1).means.reshape(-1, 2)
    # Sampling errs by 1% to 2% here. The rest allows for a posterior that is not quite Gaussian.
    assert ((found.mean(0) - mean).abs() < 0.15 * variance.sqrt()).all()
    assert (found.var(0) / variance).tolist() == pytest.approx([share] * 2, rel=0.12)
