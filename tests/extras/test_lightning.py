import lightning
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from pyrobnn import BNN, ELBO, evaluation, guides, likelihoods
from tests.problems import mlp

pytestmark = pytest.mark.extras

X = torch.randn(256, 2, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > X[:, 1]).long()
GUIDES = {
    "field": guides.AutoMeanField,
    "matrix": guides.AutoMatrixNormal,
    "mix": guides.AutoMixture,
}


class Classifier(lightning.LightningModule):
    def __init__(self, guide="field"):
        super().__init__()
        self.save_hyperparameters()
        self.model = BNN(mlp(2, 8, 2), likelihood=likelihoods.Categorical(), num_data=len(X))
        self.guide, self.elbo = GUIDES[guide](self.model), ELBO()

    def training_step(self, batch):
        torch.manual_seed(self.global_step)  # Lightning's checkpoints hold no random state
        return self.elbo.differentiable_loss(self.model, self.guide, *batch)

    def validation_step(self, batch):
        self.log("loss", self.elbo.loss(self.model, self.guide, *batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


def fit(module, folder, epochs, path=None, **options):
    batches = DataLoader(TensorDataset(X, Y), 64)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=epochs, default_root_dir=folder, **quiet, **options)
    trainer.fit(module, batches, batches, ckpt_path=path)
    return trainer.checkpoint_callback.best_model_path


@pytest.mark.parametrize("checks_first", [0, 2])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_learns_and_its_checkpoint_predicts(guide, precision, checks_first, tmp_path):
    module = Classifier(guide)
    options = {
        "precision": precision,
        "num_sanity_val_steps": checks_first,
        "gradient_clip_val": 100,
    }
    path = fit(module, tmp_path, 12, check_val_every_n_epoch=12, **options)
    loaded = Classifier.load_from_checkpoint(path)
    for own in (module, loaded):
        assert evaluation.accuracy(own.guide.posterior(num_samples=40).predict(X), Y) > 0.95
    assert_close(loaded.state_dict(), module.state_dict())


@pytest.mark.parametrize("guide", ["field", "matrix"])
def test_a_resumed_run_ends_where_an_unbroken_one_does(guide, tmp_path):
    def fresh():
        torch.manual_seed(0)
        return Classifier(guide)

    whole, resumed = fresh(), Classifier(guide)
    fit(whole, tmp_path / "whole", 4)
    fit(resumed, tmp_path / "second", 4, fit(fresh(), tmp_path / "first", 2))
    assert_close(resumed.state_dict(), whole.state_dict())


def test_a_gradient_scaler_sees_the_guides_parameters():
    def trained(is_scaled):
        torch.manual_seed(0)
        module, scaler = Classifier(), torch.amp.GradScaler("cpu", 256.0, enabled=is_scaled)
        optimiser = torch.optim.SGD(module.parameters(), 1e-3)
        scaler.scale(module.training_step((X, Y))).backward()
        scaler.step(optimiser)
        return module.state_dict()

    assert_close(trained(True), trained(False))
