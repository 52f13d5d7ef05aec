"""Thompson sampling among 40 arms, with a prior learned from earlier bandits and without one."""

import torch

import pyrobnn
from pyrobnn import likelihoods, meta, models

ROUNDS, BANDITS, NOISE = 5, 3, 0.1
torch.manual_seed(0)
arms = torch.linspace(-2, 2, 40)[:, None]


def new_bandit():
    """Each arm's mean reward: two peaks, of which either may be the higher."""
    peaks = torch.exp(-4 * (arms - torch.tensor([-1.0, 1.0])) ** 2)
    return peaks @ (1 + torch.rand(2)) - 0.6


def pull(rewards, chosen):
    return arms[chosen], rewards[chosen] + NOISE * torch.randn(len(chosen))


def regret(rewards, fit):
    """Pull one arm at random, and then always the best arm of one network from the posterior."""
    chosen = torch.randint(len(arms), (1,))
    x, y = pull(rewards, chosen)
    for _ in range(ROUNDS):
        networks = fit(x, y, num_steps=60, learning_rate=0.02, progress=False).predict(arms).means
        best = networks[torch.randint(len(networks), (1,))].argmax(1)
        chosen, (new_x, new_y) = torch.cat([chosen, best]), pull(rewards, best)
        x, y = torch.cat([x, new_x]), torch.cat([y, new_y])
    return (rewards.max() - rewards[chosen[1:]]).mean()


model = pyrobnn.BNN(models.MLP(1, [32, 32], 1), likelihood=likelihoods.Gaussian(NOISE))
earlier = [pull(new_bandit(), torch.randperm(len(arms))[:10]) for _ in range(30)]
prior = meta.PACOH(model, num_priors=1).fit(earlier, num_steps=1000, progress=False)

bandits = [new_bandit() for _ in range(BANDITS)]
for name, fit in {
    "default prior": pyrobnn.Ensemble(model, 5, repulsion="svgd").fit,
    "learned prior": lambda *data, **options: prior.adapt(model, *data, **options),
}.items():
    print(f"Regret of a pull, {name}: {sum(regret(b, fit) for b in bandits) / BANDITS:.2f}")
