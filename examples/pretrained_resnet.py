"""An ImageNet ResNet-18, fine-tuned and then made Bayesian in two ways, keeps its accuracy.

Name the data: "digits", which scikit-learn ships, or "cifar10", from the folder PYROBNN_DATA.
It needs the `pretrained` extra, and downloads 47 MB of weights.
"""

import os
import sys
from collections import OrderedDict

import numpy as np
import pyro
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn

import pyrobnn
from pyrobnn import evaluation, guides, likelihoods, priors

SPREAD = 0.02  # of each weight, around its trained value


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = convolution(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = convolution(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        shortcut = [convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 else ())

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18():
    """What `timm.create_model("resnet18.a1_in1k", pretrained=True)` gives, without needing timm."""
    net = nn.Sequential(OrderedDict(conv1=convolution(3, 64, 7, 2), bn1=nn.BatchNorm2d(64)))
    net.add_module("pool", nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1)))
    for stage, width in enumerate((64, 128, 256, 512), 1):
        blocks = nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
        net.add_module(f"layer{stage}", blocks)
    net.add_module("average", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    net.add_module("fc", nn.Linear(512, 1000))
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return net.eval()


def cifar10():
    files = (np.load(f"{os.environ['PYROBNN_DATA']}/cifar10/{n}.npz") for n in ("train", "test"))
    return [(torch.tensor(f["x"]).permute(0, 3, 1, 2) / 255, f["y"]) for f in files], 128, 300


def digits():
    x, y = load_digits(return_X_y=True)
    x = torch.tensor(x).float().view(-1, 1, 8, 8) / 16
    return [(x[:600], y[:600]), (x[600:900], y[600:900])], 64, 20


@torch.no_grad()
def features(trunk, images, side):
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    enlarged = (F.interpolate(part, side, mode="bilinear") for part in images.split(100))
    return torch.cat([trunk((part - mean) / spread) for part in enlarged])


if sys.argv[1:] not in (["digits"], ["cifar10"]):
    sys.exit(__doc__)
torch.manual_seed(0)
parts, side, steps = {"digits": digits, "cifar10": cifar10}[sys.argv[1]]()

# The layers below the last block stay as they are, so they need to run only once.
net = resnet18()
trunk = nn.Sequential(*net[:6], net.layer4[0])
top = nn.Sequential(OrderedDict(block=net.layer4[1], average=net.average, fc=nn.Linear(512, 10)))
(x, y), (x_test, y_test) = ((features(trunk, images, side), labels) for images, labels in parts)

# A new last layer, trained with weight decay, and a Gaussian around it.
head = pyrobnn.BNN(top.fc, priors.Normal(1.0), likelihoods.Categorical())
with torch.no_grad():
    pooled, pooled_test = top[:2](x), top[:2](x_test)
point = pyrobnn.Ensemble(head, 1).fit(pooled, y, num_steps=1500, learning_rate=0.05)
laplace = pyrobnn.Laplace(head, init=point).fit(pooled, y, num_steps=0)

# SVI of the last convolution too. The prior is centred on the trained weights, and the guide starts
# as wide as the prior: a short run could not widen it from the default.
top.fc.load_state_dict(point.mean)
top.requires_grad_(False)
model = pyrobnn.BNN(
    top.eval(), priors.Pretrained(SPREAD), likelihoods.Categorical(), only=["block.conv2.*", "fc.*"]
)
guide = guides.AutoMeanField(model, estimator="local", init_scale=SPREAD)
svi = pyrobnn.SVI(model, guide, pyro.optim.Adam({"lr": 3e-4}), compile=False)
svi.fit(x, y, batch_size=64, num_steps=steps)

predictions = {
    "fine-tuned": point.predict(pooled_test),
    "Laplace": laplace.predict(pooled_test),
    "SVI": guide.posterior().predict(x_test, num_samples=10),
}
for name, prediction in predictions.items():
    scores = evaluation.scores(prediction, y_test) | {"epistemic": prediction.epistemic.mean()}
    print(f"{name}:", ", ".join(f"{score} {value:.3f}" for score, value in scores.items()))
