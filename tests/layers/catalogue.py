"""A small network around every layer and utility of torch. Each maps five rows to two outputs."""

import warnings
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune, rnn
from torch.utils import checkpoint

ROWS = 5


@dataclass(frozen=True)
class Case:
    body: object  # builds the layers before a linear head
    shape: tuple = (3,)  # of a row
    tokens: bool = False
    twin: object = None  # builds what it should equal, where that is not itself
    is_random: bool = False  # in training mode, so the comparison is in evaluation mode
    # For some families, the error or the warning that they must give.
    refused: dict = field(default_factory=dict)
    warned: dict = field(default_factory=dict)

    def build(self, as_twin=False):
        torch.manual_seed(0)
        x = torch.randint(4, (ROWS, *self.shape)) if self.tokens else torch.randn(ROWS, *self.shape)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the older utilities
            body = (self.twin if as_twin and self.twin else self.body)()
            net = nn.Sequential(body, nn.Flatten(), nn.LazyLinear(2)).double()
        x = x if self.tokens else x.double()
        net(x)  # shapes the lazy layers, and gives the normalisations statistics
        return net.train(not self.is_random), x


class Using(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.listed = nn.ParameterList([torch.randn(3)])
        self.named = nn.ParameterDict({"mix": torch.randn(3, 3)})
        self.layers = nn.ModuleDict({"only": nn.Linear(3, 3)})
        self.unused, self.shift = nn.Linear(1, 1), nn.Buffer(torch.randn(3))

    def forward(self, x):
        return self.layers["only"](x @ self.named["mix"] * self.listed[0] + self.shift).tanh()


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


class Lookup(nn.Embedding):
    """What an embedding's options mean for its output, in plain operations."""

    def forward(self, tokens):
        if self.padding_idx is not None:
            return self.weight[tokens] * (tokens != self.padding_idx)[..., None]
        rows = self.weight[tokens]
        norms = rows.norm(dim=-1, keepdim=True)
        return rows * (self.max_norm / (norms + 1e-7)).clamp(max=1) if self.max_norm else rows


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, slope):
        (x,) = context.saved_tensors
        return slope * x.sigmoid() * (1 + x * (-x).sigmoid())


def own_function(x, layer):
    return checkpoint.checkpoint(
        lambda v: Swish.apply(layer(Swish.apply(v))), x, use_reentrant=False
    )


def masked_through_data(x, layer):
    layer.weight.data *= torch.ones(3, 3).tril()
    return layer(x)


def masked(x, layer):
    return x @ layer.weight.tril().T + layer.bias


def pruned_table(kind):
    return prune.l1_unstructured(kind(4, 2, padding_idx=0), "weight", 3)


def side_by_side(first, *layers):
    """Layers without parameters, each applied to the output of `first`."""

    def apply(x, first, *layers):
        return torch.cat([layer(first(x)).flatten(1) for layer in layers], 1)

    return Using(apply, first, *layers)


def of_dimension(dims, kinds, *args, **options):
    return [getattr(nn, kind.format(dims))(*args, **options) for kind in kinds.split()]


def spatial(dims, kinds, *args, case=None, **options):
    def body():
        return side_by_side(
            getattr(nn, f"Conv{dims}d")(2, 2, 1), *of_dimension(dims, kinds, *args, **options)
        )

    return Case(body, (2, *[2 + (dims < 3)] * dims), **case or {})


def unpooled(dims):
    layers = partial(of_dimension, dims)

    def body():
        parts = [
            *layers("Conv{}d", 1, 2, 1),
            *layers("MaxPool{}d", 2, return_indices=True),
            *layers("MaxUnpool{}d", 2),
        ]
        return Using(lambda x, first, pool, unpool: unpool(*pool(first(x))), *parts)

    return Case(body, (1, *[2] * dims))


def recurrent(kind, **options):
    def body():
        return Using(
            lambda x, layer: layer(x.transpose(0, 1))[0][-1], kind(2, 2 + bool(options), **options)
        )

    return Case(body, (3, 2), is_random="dropout" in options)


def cell(kind):
    def unrolled(x, layer):
        state = None
        for step in x.unbind(1):
            state = layer(step, state)
        return state[0] if isinstance(state, tuple) else state

    return Case(lambda: Using(unrolled, kind(2, 2)), (3, 2))


def packed(x, layer):
    lengths = 1 + (x[:, 0, 0] > 0) + (x[:, 0, 1] > 0)
    sequences = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(layer(sequences)[0], batch_first=True, total_length=3)[0]


def padded_encoder(x, encoder):
    padding = torch.cat([torch.zeros_like(x[:, :2, 0]), x[:, 2:, 0]], 1) > 0
    return encoder(x, src_key_padding_mask=padding)


def changed(change, layer=lambda: nn.Linear(3, 3)):
    def body():
        change(built := layer())
        return nn.Sequential(built, nn.Tanh())

    return body


def block(wrap):
    def body():
        inner = nn.Sequential(nn.Tanh(), nn.Linear(3, 3), nn.LayerNorm(3), nn.Tanh())
        return Using(lambda x, first, inner: wrap(inner, first(x)), nn.Linear(3, 3), inner)

    return body


def recomputed(wrap, **options):
    return Case(block(wrap), twin=block(lambda inner, x: inner(x)), **options)


def without_gradient(x, layer):
    with torch.no_grad():
        return layer(x)


def fused():
    layers = nn.Conv1d(2, 2, 2).eval(), nn.BatchNorm1d(2).eval()
    return nn.utils.fuse_conv_bn_eval(*layers)


def channels_last_in_memory():
    return nn.utils.convert_conv2d_weight_memory_format(nn.Conv2d(2, 2, 2), torch.channels_last)


def selectively():
    return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


ACTIVATIONS = (
    "CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid "
    "Mish PReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink"
)
POOLS = "AdaptiveAvgPool{0}d AdaptiveMaxPool{0}d AvgPool{0}d MaxPool{0}d"
PADS = "CircularPad{0}d ReflectionPad{0}d ReplicationPad{0}d ZeroPad{0}d"
FAMILIES = ("kernels", "guides", "natural gradients", "ensembles", "Laplace")
STALE_VECTORS = {"kernels": "spectral_norm", "Laplace": "spectral_norm"}

CASES = {
    "containers": Case(Containers),
    "activations": Case(
        lambda: side_by_side(
            nn.Linear(3, 2), *of_dimension(1, ACTIVATIONS), nn.Threshold(0.1, -1.0)
        )
    ),
    "in place": Case(
        lambda: nn.Sequential(nn.Linear(3, 3), nn.ReLU(True), nn.Linear(3, 3), nn.SiLU(True))
    ),
    "softmaxes": Case(
        lambda: side_by_side(
            nn.Conv2d(2, 2, 1), *of_dimension(1, "Softmax LogSoftmax Softmin", 1), nn.Softmax2d()
        ),
        (2, 2, 2),
    ),
    "bilinear": Case(lambda: Using(lambda x, layer: layer(x, x.cos()), nn.Bilinear(3, 3, 2))),
    "distances": Case(
        lambda: Using(
            lambda x, f, a, b: torch.stack([a(f(x), x), b(f(x), x)], 1),
            nn.Linear(3, 3),
            nn.CosineSimilarity(),
            nn.PairwiseDistance(),
        )
    ),
    "used twice": Case(lambda: Using(lambda x, layer: layer(layer(x).tanh()), nn.Linear(3, 3))),
    "data parallel": Case(lambda: nn.DataParallel(nn.Linear(3, 2))),
    **{f"convolutions {d}d": spatial(d, "Conv{0}d ConvTranspose{0}d", 2, 2, 2) for d in (1, 2, 3)},
    "convolution options": Case(
        lambda: nn.Sequential(
            nn.Conv2d(2, 2, 2, groups=2, dilation=2, padding=1),
            nn.Conv2d(2, 1, 3, padding="same", padding_mode="circular"),
            nn.Conv2d(1, 1, 2, stride=2),
        ),
        (2, 4, 4),
    ),
    **{f"pools {d}d": spatial(d, POOLS, 2) for d in (1, 2, 3)},
    **{f"power pools {d}d": spatial(d, "LPPool{}d", 2, 2) for d in (1, 2, 3)},
    **{f"unpooling {d}d": unpooled(d) for d in (1, 2, 3)},
    **{f"padding {d}d": spatial(d, PADS, (1, 0, *[0, 0] * (d - 1))) for d in (1, 2, 3)},
    **{f"constant padding {d}d": spatial(d, "ConstantPad{}d", (1, 0), 0.5) for d in (1, 2, 3)},
    **{
        f"fractional pool {d}d": Case(
            lambda d=d: nn.Sequential(
                *of_dimension(d, "Conv{}d", 1, 1, 1),
                *of_dimension(d, "FractionalMaxPool{}d", 2, output_size=3),
            ),
            (1, *[7] * d),
            refused={"kernels": "FractionalMaxPool", "Laplace": "FractionalMaxPool"},
        )
        for d in (2, 3)
    },
    "resampling": Case(
        lambda: side_by_side(
            nn.Conv2d(1, 4, 1),
            nn.Upsample((3, 2), mode="bicubic"),
            nn.UpsamplingBilinear2d((1, 3)),
            nn.UpsamplingNearest2d((1, 3)),
            nn.PixelShuffle(2),
            nn.PixelUnshuffle(2),
        ),
        (1, 2, 2),
    ),
    "channel shuffle": Case(
        lambda: nn.Sequential(nn.Conv2d(1, 4, 1), nn.ChannelShuffle(2)), (1, 2, 2)
    ),
    "patches": Case(
        lambda: nn.Sequential(
            nn.Linear(3, 9), nn.Unflatten(1, (1, 3, 3)), nn.Unfold(2), nn.Fold(3, 2)
        )
    ),
    **{f"batch norm {d}d": spatial(d, "BatchNorm{}d", 2) for d in (1, 2, 3)},
    "batch norm, cumulative": Case(
        lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, momentum=None))
    ),
    "batch norm, synchronised": Case(lambda: nn.Sequential(nn.Linear(3, 3), nn.SyncBatchNorm(3))),
    "batch norm, no statistics": Case(
        lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, track_running_stats=False)),
        refused={"Laplace": "batch normalisation"},
    ),
    **{f"instance norm {d}d": spatial(d, "InstanceNorm{}d", 2, affine=True) for d in (1, 2, 3)},
    "instance norm, statistics": spatial(1, "InstanceNorm{}d", 2, track_running_stats=True),
    "other norms": Case(
        lambda: side_by_side(
            nn.Conv2d(2, 2, 1),
            nn.GroupNorm(1, 2),
            nn.LayerNorm([2, 2]),
            nn.RMSNorm(2),
            nn.LocalResponseNorm(2),
        ),
        (2, 2, 2),
    ),
    "cross-map norm": Case(
        lambda: nn.Sequential(nn.Conv2d(2, 3, 1), nn.CrossMapLRN2d(3)),
        (2, 2, 2),
        refused={"Laplace": "because of CrossMapLRN2d; use linearised=False"},
    ),
    "dropouts": Case(
        lambda: side_by_side(nn.Linear(3, 3), *of_dimension(1, "Dropout AlphaDropout RReLU")),
        is_random=True,
    ),
    **{
        f"channel dropout {d}d": spatial(
            d, "Dropout{}d FeatureAlphaDropout", case={"is_random": True}
        )
        for d in (1, 2, 3)
    },
    **{kind.__name__: recurrent(kind) for kind in (nn.RNN, nn.GRU, nn.LSTM)},
    "LSTM options": recurrent(nn.LSTM, num_layers=2, dropout=0.5, bidirectional=True, proj_size=1),
    **{kind.__name__: cell(kind) for kind in (nn.RNNCell, nn.GRUCell, nn.LSTMCell)},
    "packed sequences": Case(lambda: Using(packed, nn.GRU(2, 2, batch_first=True)), (3, 2)),
    "as long as the batch": Case(
        lambda: Using(
            lambda x, layer: layer(x.transpose(0, 1)).tanh().transpose(0, 1), nn.Linear(2, 2)
        ),
        (ROWS, 2),
    ),
    "attention": Case(
        lambda: Using(
            lambda x, layer: layer(x, x[..., :1], x)[0],
            nn.MultiheadAttention(2, 1, add_bias_kv=True, kdim=1, batch_first=True),
        ),
        (3, 2),
    ),
    "encoder with padding": Case(
        lambda: Using(
            padded_encoder,
            nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 2, batch_first=True), 1),
        ),
        (3, 4),
        is_random=True,
    ),
    "transformer": Case(
        lambda: Using(
            lambda x, layer: layer(x, x[:, :2]),
            nn.Transformer(3, 1, 1, 1, 2, 0.0, batch_first=True),
        ),
        (3, 3),
    ),
    **{
        f"embedding, {name}": Case(
            partial(nn.Embedding, 4, 2, **{name: value}),
            tokens=True,
            twin=partial(Lookup, 4, 2, **{name: value}),
        )
        for name, value in {
            "padding_idx": 0,
            "max_norm": 0.5,
            "scale_grad_by_freq": True,
            "sparse": True,
        }.items()
    },
    **{
        f"bag, {mode}": Case(partial(nn.EmbeddingBag, 4, 2, mode=mode, padding_idx=0), tokens=True)
        for mode in ("sum", "mean", "max")
    },
    "embedding, pruned": Case(
        partial(pruned_table, nn.Embedding), tokens=True, twin=partial(pruned_table, Lookup)
    ),
    "masked through .data": Case(
        lambda: Using(masked_through_data, nn.Linear(3, 3)),
        twin=lambda: Using(masked, nn.Linear(3, 3)),
    ),
    "checkpoint, own function": Case(
        lambda: Using(own_function, nn.Linear(3, 5)),
        twin=lambda: Using(
            lambda x, f: nn.functional.silu(f(nn.functional.silu(x))), nn.Linear(3, 5)
        ),
    ),
    "bag, offsets": Case(
        lambda: Using(
            lambda x, bag: bag(x.flatten(), 3 * torch.arange(len(x)), x.flatten().double() + 1),
            nn.EmbeddingBag(4, 2, mode="sum"),
        ),
        tokens=True,
    ),
    "bag, sparse": Case(
        partial(nn.EmbeddingBag, 4, 2, sparse=True),
        tokens=True,
        twin=partial(nn.EmbeddingBag, 4, 2),
    ),
    "weight norm": Case(changed(parametrizations.weight_norm)),
    "weight norm, older": Case(changed(nn.utils.weight_norm)),
    "spectral norm": Case(changed(parametrizations.spectral_norm), warned=STALE_VECTORS),
    "spectral norm, older": Case(changed(nn.utils.spectral_norm), warned=STALE_VECTORS),
    "orthogonal": Case(changed(parametrizations.orthogonal)),
    "parametrised": Case(
        changed(lambda layer: parametrize.register_parametrization(layer, "weight", Symmetric()))
    ),
    "pruned": Case(changed(lambda layer: prune.l1_unstructured(layer, "weight", 0.5))),
    "pruned for good": Case(
        changed(lambda layer: prune.remove(prune.ln_structured(layer, "weight", 1, 2, 0), "weight"))
    ),
    "fused": Case(fused, (2, 3)),
    "memory format": Case(channels_last_in_memory, (2, 3, 3)),
    "functional call": Case(
        lambda: Using(
            lambda x, layer: torch.func.functional_call(layer, {"bias": 2 * layer.bias}, x),
            nn.Linear(3, 2),
        )
    ),
    "checkpoint": recomputed(partial(checkpoint.checkpoint, use_reentrant=False)),
    "checkpoint, selective": recomputed(
        partial(checkpoint.checkpoint, use_reentrant=False, context_fn=selectively)
    ),
    "checkpoint, sequential": recomputed(
        lambda inner, x: checkpoint.checkpoint_sequential(inner, 2, x, use_reentrant=False)
    ),
    "checkpoint, reentrant": recomputed(
        partial(checkpoint.checkpoint, use_reentrant=True),
        refused=dict.fromkeys(FAMILIES, r"1\.1\.weight' is used inside.*use_reentrant=False"),
    ),
    "no_grad": Case(
        lambda: Using(without_gradient, nn.Linear(3, 2)),
        refused=dict.fromkeys(FAMILIES, r"0\.weight under no_grad"),
    ),
    "detach": Case(
        lambda: Using(lambda x, layer: layer(x).detach(), nn.Linear(3, 2)),
        refused=dict.fromkeys(FAMILIES, r"0\.weight under no_grad or behind detach"),
    ),
}
