import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import pyrobnn
from pyrobnn import BNN, MCMC, SVI, likelihoods, priors
from pyrobnn.guides import AutoMeanField
from pyrobnn.kernels import NUTS
from pyrobnn.posterior import storage
from tests.problems import ONE_WEIGHT, mlp, regression_data

FILES = Path(__file__).parents[1] / "files"


def stored_model():
    """The model of the files in tests/files. It must not change."""
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh(), nn.Linear(2, 1))
    return BNN(net, priors.Hierarchical(), likelihoods.StudentT(), only="3.*")


@pytest.fixture
def saved(tmp_path):
    model = BNN(mlp(3, 4, 1))
    AutoMeanField(model).posterior(*regression_data()).save(tmp_path / "p.safetensors")
    return tmp_path / "p.safetensors"


@pytest.mark.slow
def test_a_new_process_predicts_the_same_with_no_pickle_and_no_warm_up(tmp_path):
    model, (x, y) = stored_model(), regression_data(features=2)
    guide = AutoMeanField(model)
    SVI(model, guide).fit(x, y, num_steps=10, progress=False)
    guide.posterior().save(tmp_path / "p")
    program = f"""
import pickle, torch, pyrobnn
from tests.posterior.test_storage import stored_model
pickle.load = pickle.loads = torch.load = None
posterior = pyrobnn.load({str(tmp_path / "p")!r}, stored_model())
print(posterior.predict({x.tolist()}, num_samples=9, seed=5).variance.tolist())
"""
    child = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        cwd=FILES.parents[1],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
    )
    assert child.stdout.strip() == str(
        guide.posterior().predict(x, num_samples=9, seed=5).variance.tolist()
    ), child.stderr


def test_mcmc_draws_keep_their_chains_and_statistics(tmp_path):
    model, (x, y) = BNN(mlp(3, 4, 1)), regression_data()
    mcmc = MCMC(NUTS(model, max_tree_depth=2), 5, num_chains=2, progress=False).run(x, y)
    mcmc.posterior().save(tmp_path / "p")
    assert load_file(tmp_path / "p")["source/0.bias"].equal(mcmc.get_samples(True)["0.bias"])
    exported = pyrobnn.load(tmp_path / "p", BNN(mlp(3, 4, 1))).to_arviz(x, y, num_prior_samples=0)
    assert (
        exported["posterior"]["0.bias"].values == mcmc.get_samples(True)["0.bias"].numpy()
    ).all()
    assert (
        exported["sample_stats"]["energy"].values == mcmc.sample_stats()["energy"].numpy()
    ).all()


@pytest.mark.parametrize("name", ["v1-variational", "v1-mcmc"])
def test_files_of_every_format_version_still_open(name):
    """The expected values are worked out here, from the file's bare tensors."""
    tensors, x = load_file(FILES / f"{name}.safetensors"), torch.randn(5, 2)
    posterior = pyrobnn.load(FILES / f"{name}.safetensors", stored_model())
    body = stored_model().net.module.eval()
    body.load_state_dict({key: tensors[f"module0/net.module.{key}"] for key in body.state_dict()})
    draws = posterior.sample(6, seed=0)
    if name == "v1-mcmc":
        assert draws["3.weight"].equal(tensors["source/3.weight"].flatten(0, 1))
    else:
        assert posterior.mean["3.weight"].flatten().equal(tensors["source/loc"][1:3])
        assert posterior.stddev["3.weight"].flatten().allclose(tensors["source/scale"][1:3])
    prediction = posterior.predict(x, num_samples=6, seed=0)
    expected = draws["3.weight"][:, 0] @ body[:3](x).detach().T + draws["3.bias"]
    torch.testing.assert_close(prediction.means, expected)
    torch.testing.assert_close(
        prediction.aleatoric[0], 2 * draws["likelihood.scale"].square().mean()
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: BNN(mlp(3, 5, 1)), r"0\.weight' is \(4, 3\) in the posterior and \(5, 3\)"),
        (lambda: BNN(mlp(3, 4, 1, activation=nn.ReLU)), "Tanh in the posterior and ReLU"),
        (
            lambda: BNN(mlp(3, 4, 1), likelihood=likelihoods.Poisson()),
            "Gaussian in the posterior and Poisson",
        ),
        (lambda: BNN(mlp(3, 4, 1), likelihood=likelihoods.Gaussian(0.1)), "scale' is absent"),
        (lambda: BNN(mlp(3, 4, 1), only="2.*"), "random in"),
        (lambda: lambda x: None, "which this model lacks"),
    ],
)
def test_a_file_of_another_model_is_refused(saved, build, message):
    with pytest.raises(ValueError, match=f"p.safetensors.*another model.*{message}"):
        pyrobnn.load(saved, build())


@pytest.mark.parametrize("share", [0, 0.001, 0.2, 0.999])
def test_a_file_that_is_cut_short_is_refused(saved, share):
    saved.write_bytes(saved.read_bytes()[: int(share * saved.stat().st_size)])
    with pytest.raises(ValueError, match="cut short"):
        pyrobnn.load(saved, BNN(mlp(3, 4, 1)))


def test_foreign_and_future_files_are_refused(saved):
    model, tensors = BNN(mlp(3, 4, 1)), {k: v.clone() for k, v in load_file(saved).items()}
    with safe_open(saved, "pt") as file:
        metadata = file.metadata()
    for write, message in [
        (lambda: torch.save(tensors, saved), "not a safetensors file"),
        (lambda: save_file(tensors, saved), "not a pyrobnn posterior"),
        (lambda: save_file(tensors, saved, {**metadata, "format_version": "99"}), "version 99"),
        (lambda: save_file({}, saved, metadata), "damaged"),
        (saved.unlink, "no file"),
    ]:
        write()
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            pyrobnn.load(saved, model)


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def fail(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("disk full")

    before, posterior = saved.read_bytes(), pyrobnn.load(saved, BNN(mlp(3, 4, 1)))
    monkeypatch.setattr(storage, "save_file", fail)
    with pytest.raises(OSError, match="disk full"):
        posterior.save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_a_posterior_follows_the_dtype_of_the_model_it_loads_into(saved):
    single, double = (
        pyrobnn.load(saved, BNN(mlp(3, 4, 1).to(d))) for d in (torch.float32, torch.float64)
    )
    assert double.predict(torch.randn(2, 3)).mean.dtype == torch.float64
    torch.testing.assert_close(single.mean, double.mean, check_dtype=False)


def structured_model():
    """The model of tests/files/v1-structured.safetensors. It must not change."""
    layers = [nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2), nn.Linear(2, 1, bias=False)]
    return BNN(nn.Sequential(*layers))


def test_a_file_with_every_structured_source_still_opens():
    """The expected values are worked out here, from the file's bare tensors."""
    path = FILES / "v1-structured.safetensors"
    part = [{} for _ in range(6)]
    for key, tensor in load_file(path).items():
        if key.startswith("source/"):
            _, index, name = key.split("/", 2)
            part[int(index)][name] = tensor
    matrix, inducing, masked, family, rows, _ = part
    posterior = pyrobnn.load(path, structured_model())
    outputs = matrix["outputs/factor"].square().sum(1)
    inputs = matrix["inputs/scale"].square() + matrix["inputs/factor"].square().sum(1)
    expected = {
        "0.weight": outputs.outer(inputs[:3]).sqrt(),
        "0.bias": (outputs * inputs[3]).sqrt(),
        "2.weight": masked["loc"].abs() * (1 / masked["keep"] - 1).sqrt(),
        "2.bias": 2**0.5 * family["scale"],
        "3.weight": rows["root"].norm(dim=-1),
    }
    torch.testing.assert_close({name: posterior.stddev[name] for name in expected}, expected)
    joined = torch.cat([posterior.mean["1.weight"], posterior.mean["1.bias"][:, None]], 1)
    found = inducing["pseudo/inputs"] @ joined.T
    torch.testing.assert_close(found, inducing["pseudo/outputs"], atol=0.01, rtol=0)
    assert posterior.predict(torch.ones(1, 3), num_samples=2).epistemic > 0


def mixed_models():
    """The models of tests/files/v1-mixture.safetensors. They must not change."""
    members = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    return [
        BNN(members, likelihood=likelihoods.Gaussian(0.5), only="1.weight"),
        BNN(nn.Linear(2, 1), likelihood=likelihoods.Gaussian(0.5), only=[]),
    ]


def test_a_file_with_a_tempered_ensemble_and_a_plain_network_still_opens():
    """The expected values are worked out here, from the file's bare tensors."""
    path, x = FILES / "v1-mixture.safetensors", torch.randn(5, 2)
    tensors, mixture = load_file(path), pyrobnn.load(path, mixed_models())

    def of_members(name):
        (found,) = (v for k, v in tensors.items() if "0/source/" in k and k.endswith(name))
        return found[0].reshape(3, 1, -1)

    normalised = (x - of_members("running_mean")) / (of_members("running_var") + 1e-5).sqrt()
    hidden = normalised * of_members("0.weight") + of_members("0.bias")
    members = (hidden * of_members("1.weight")).sum(-1) + of_members("1.bias")[..., 0]
    weight, bias = (tensors[f"component1/module0/net.module.{name}"] for name in ("weight", "bias"))
    prediction, temperature = mixture.predict(x), 2.0
    torch.testing.assert_close(prediction.means, torch.cat([members, weight @ x.T + bias]))
    assert prediction.weights.tolist() == pytest.approx([0.2, 0.2, 0.2, 0.4])
    assert float(prediction.aleatoric[0]) == pytest.approx(0.25 * (0.6 * temperature + 0.4))


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path):
    posterior, path = ONE_WEIGHT.exact_posterior(4), tmp_path / "posterior"
    umask = os.umask(0o027)
    try:
        posterior.save(path)
    finally:
        os.umask(umask)
    assert path.stat().st_mode & 0o777 == 0o640
    path.chmod(0o604)
    posterior.save(path)
    assert path.stat().st_mode & 0o777 == 0o604


def test_a_save_that_fails_names_the_path_and_keeps_the_old_file(tmp_path):
    path = tmp_path / "posterior"
    ONE_WEIGHT.exact_posterior(4).save(path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(OSError, match=f"Cannot save to {path}"):
            ONE_WEIGHT.exact_posterior(10**6).save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]
