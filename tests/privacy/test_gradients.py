"""Clipped sums against a loop over the records."""

import pytest
import timm
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_robust.privacy import (
    AutomaticClipping,
    BoundedAdaptiveClipping,
    ConstantClipping,
    _gradients,
    clipped_gradients,
    replace_batch_norm,
)
from tests.privacy.oracles import assert_equals_the_loop, flat, one_at_a_time
from tests.support import network

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


class Custom(nn.Module):
    """A network made of a function and the layers or parameters that it uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, inputs):
        return self.function(self, inputs)


@st.composite
def architectures(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    axes, records = draw(st.sampled_from([1, 2])), draw(st.integers(1, 5))
    if axes == 1 and draw(st.booleans()):
        inputs = torch.randint(6, (records, 4))
        layers = [nn.Embedding(6, 9, padding_idx=draw(st.sampled_from([None, 0, -1])))]
    else:
        inputs, layers = torch.randn(records, 4, *[draw(st.integers(3, 9)) for _ in range(axes)]), []
    for _ in range(draw(st.integers(1, 5))):
        _, channels, *sides = nn.Sequential(*layers)(inputs).shape
        kind, bias = draw(st.sampled_from(["conv", "conv", "linear", "group", "layer"])), draw(st.booleans())
        if kind == "conv":
            kernel, stride, dilation = ([draw(st.integers(1, most)) for _ in sides] for most in (3, 3, 2))
            is_same = draw(st.booleans())
            layer = (nn.Conv1d, nn.Conv2d)[axes - 1](
                channels,
                draw(st.sampled_from([4, 8, 32])),
                kernel,
                1 if is_same else stride,
                "same"
                if is_same
                else [(size - 1) * step // 2 + 1 for size, step in zip(kernel, dilation, strict=True)],
                dilation,
                draw(st.sampled_from([1, 2, 4])),
                bias,
                draw(st.sampled_from(["zeros", "replicate"])),
            )
        elif kind == "linear":
            layer = nn.Linear(sides[-1], draw(st.integers(2, 9)), bias)
        else:
            layer = nn.GroupNorm(2, channels) if kind == "group" else nn.LayerNorm(sides, bias=bias)
        for weight in layer.parameters():
            weight.requires_grad_(draw(st.integers(0, 5)) < 5).data.normal_()
        layers += [layer, draw(st.sampled_from([nn.ReLU(inplace=True), nn.SiLU(inplace=True), nn.Tanh()]))]
    model = nn.Sequential(*layers, nn.Flatten())
    model.append(nn.Linear(model(inputs).shape[1], 3))
    # torch 2.11 crashes in its own backward pass through a channels-last GroupNorm that follows a frozen layer.
    if axes == 2 and draw(st.booleans()) and torch.__version__ >= "2.14":
        return model.to(memory_format=torch.channels_last), inputs.contiguous(memory_format=torch.channels_last)
    return model, inputs


@settings(max_examples=40)
@given(architectures())
def test_random_architectures(case):
    assert_equals_the_loop(*case, general=None)


@pytest.mark.parametrize("side", [1, 3, 7, 12])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolutions_take_the_fast_path(side, memory_format):
    first, second = nn.Conv2d(4, 32, 3, 2, 2, 2), nn.Conv2d(32, 128, (3, 2), padding="same", groups=2)
    layers = [first, nn.GroupNorm(4, 32), nn.ReLU(inplace=True), second, nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    inputs = torch.randn(5, 4, side, side).contiguous(memory_format=memory_format)
    assert_equals_the_loop(nn.Sequential(*layers).to(memory_format=memory_format), inputs)


def test_stock_resnet18():
    model = replace_batch_norm(torchvision.models.resnet18(num_classes=3))
    assert_equals_the_loop(model, torch.rand(2, 3, 32, 32))


def test_stock_vit_with_its_class_token_positions_and_layer_scales():
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, num_classes=3, depth=3, init_values=0.5)
    assert_equals_the_loop(model, torch.rand(3, 3, 32, 32))


def test_swin_whose_windows_fold_into_the_batch_axis():
    options = {"embed_dim": 8, "depths": (2, 1), "num_heads": (1, 2), "window_size": 2, "drop_path_rate": 0}
    model = timm.models.SwinTransformer(img_size=16, num_classes=3, **options)
    tables = [name for name, _ in model.named_parameters() if "bias_table" in name]
    assert_equals_the_loop(model, torch.rand(4, 3, 16, 16), general=tables)


def test_zero_weights_do_not_hide_a_branch_from_the_checks():
    def forward(self, inputs):
        return (inputs + self.gate * self.inner(inputs.transpose(0, 1)).transpose(0, 1)).flatten(1)

    model = Custom(forward, inner=nn.Linear(4, 4), gate=torch.zeros(4))
    assert_equals_the_loop(model, torch.randn(3, 3, 4), general=["inner.weight", "inner.bias"])
    assert not model.gate.any()


def linear():
    return nn.Linear(4, 4, bias=False)


def frozen_batch_norm():
    layer = nn.BatchNorm1d(6)
    layer(3 * torch.randn(9, 6) + 1)
    return layer.eval()


ODD = {
    "called twice": (lambda m, x: m.a(m.a(x).tanh()), {"a": linear}, []),
    "weight reused": (lambda m, x: m.b(m.a(x) @ m.a.weight), {"a": linear, "b": linear}, ["a.weight"]),
    "weight norm": (lambda m, x: F.linear(x, F.normalize(m.a.weight)), {"a": linear}, ["a.weight"]),
    "sequence first": (lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), {"a": linear}, ["a.weight"]),
    "positions folded": (lambda m, x: m.a(x.flatten(0, 1)).view(x.shape), {"a": linear}, []),
    "records reversed": (lambda m, x: m.a(x.flip(0)).flip(0), {"a": linear}, ["a.weight"]),
    "no batch axis": (lambda m, x: x * m.a(x.new_ones(6, 4)), {"a": linear}, ["a.weight"]),
    "unused": (lambda m, x: m.a(x), {"a": linear, "b": linear}, []),
    "output unused": (lambda m, x: (m.b(x), m.a(x))[1], {"a": linear, "b": linear}, []),
    "in place on a view": (lambda m, x: m.a(x).mul_(3).relu_(), {"a": linear}, []),
    "edits its input": (lambda m, x: m.a(x.mul_(2)) @ m.b.weight, {"a": linear, "b": linear}, ["b.weight"]),
    "keywords": (lambda m, x: F.linear(weight=m.a.weight, input=x).relu_(), {"a": linear}, []),
    "reshaped scale": (lambda m, x: m.a.view(1, -1, 1) * x + m.a.unsqueeze(1), {"a": lambda: torch.randn(6)}, []),
    "frames folded": (
        lambda m, x: m.b(m.a(x.reshape(-1, 2, 4))).reshape(len(x), -1),
        {"a": lambda: nn.Conv1d(2, 32, 3, padding=1), "b": lambda: nn.Conv1d(32, 64, 3, padding=1, groups=2)},
        [],
    ),
    "prelu": (lambda m, x: m.a(x), {"a": lambda: nn.PReLU(6)}, []),
    "rms norm": (lambda m, x: m.a(x), {"a": lambda: nn.RMSNorm(4)}, []),
    "instance norm": (lambda m, x: m.a(x).relu_(), {"a": lambda: nn.InstanceNorm1d(6, affine=True)}, []),
    "transposed": (lambda m, x: m.a(x), {"a": lambda: nn.ConvTranspose1d(6, 2, 3, 2)}, []),
    "conv3d": (lambda m, x: m.a(x.view(-1, 2, 3, 2, 2)), {"a": lambda: nn.Conv3d(2, 3, 2, padding=1)}, []),
    "frozen batch norm": (lambda m, x: m.a(x), {"a": frozen_batch_norm}, []),
    "recurrent": (lambda m, x: m.a(x)[0], {"a": lambda: nn.GRU(4, 2, bias=False, batch_first=True)}, None),
    "attention": (lambda m, x: m.a(x, x, x)[0], {"a": lambda: nn.MultiheadAttention(4, 2, batch_first=True)}, None),
    "branches on values": (lambda m, x: m.a(x if x.abs().max() < 9 else -x), {"a": linear}, ["a.weight"]),
    "checkpointed": (lambda m, x: checkpoint(lambda y: m.a(m.a(y).sin()), x, use_reentrant=False), {"a": linear}, None),
}


@pytest.mark.parametrize("records", [1, 6])
@pytest.mark.parametrize("name", ODD)
def test_unusual_networks(name, records):
    function, parts, general = ODD[name]
    model = nn.Sequential(Custom(function, **{key: make() for key, make in parts.items()}), nn.Flatten())
    inputs = torch.randn(records, 6, 4)
    inputs[0, 0, 0] = 10
    assert_equals_the_loop(model, inputs, general=general and [f"0.{key}" for key in general])


@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"padding_idx": 3}, {"scale_grad_by_freq": True}])
def test_embedding_with_repeated_tokens_and_a_tied_head(options):
    tokens = torch.randint(5, (4, 7))
    general = ["table.weight"] if "scale_grad_by_freq" in options else []
    for forward in (lambda m, x: m.table(x).sin().mean(1), lambda m, x: F.linear(m.table(x).mean(1), m.table.weight)):
        assert_equals_the_loop(Custom(forward, table=nn.Embedding(5, 3, **options)), tokens, general=general)


def test_a_pass_that_departs_from_the_plan_takes_the_general_route():
    def forward(self, inputs):
        return self.head(inputs) + (inputs @ self.head.weight.T if len(inputs) not in (2, 3) else 0)

    assert_equals_the_loop(Custom(forward, head=linear()), torch.randn(5, 4), general=None)


def by_length(inputs):
    return inputs.ne(0).sum(1).argsort(descending=True, stable=True)


def padded_last(inputs):
    rows, is_full = torch.arange(len(inputs)), inputs.ne(0).all(1)
    return torch.cat([rows[is_full], rows[~is_full]])


@pytest.mark.parametrize("arrange", [by_length, padded_last])
def test_rows_that_only_real_records_put_out_of_order(arrange):
    def forward(self, inputs):
        hidden, order = self.before(inputs), arrange(inputs)
        return self.after(hidden[order].tanh())[order.argsort()]

    model = Custom(forward, before=linear(), after=linear())
    assert_equals_the_loop(model, torch.randn(4, 4).tril(), general=["after.weight"])


def test_sorting_within_a_record_keeps_the_fast_path():
    assert_equals_the_loop(Custom(lambda m, x: m.a(x.topk(4).values.sort(1).values), a=linear()), torch.randn(5, 4))


def test_a_weight_that_is_also_held_in_a_list():
    model = Custom(lambda m, x: (x @ m.held[0]).tanh() @ m.weight, weight=torch.randn(4, 4))
    model.held = [model.weight]
    assert_equals_the_loop(model, torch.randn(5, 4), general=["weight"])


def test_a_packed_lstm_over_padded_tokens():
    def forward(self, tokens):
        packed = nn.utils.rnn.pack_padded_sequence(self.table(tokens), tokens.ne(0).sum(1), True, False)
        return self.lstm(packed)[1][0][-1]

    model = Custom(forward, table=nn.Embedding(9, 4, padding_idx=0), lstm=nn.LSTM(4, 2, bias=False))
    tokens = torch.randint(1, 9, (5, 6)).tril()
    assert_equals_the_loop(model, tokens, general=["lstm.weight_ih_l0", "lstm.weight_hh_l0"])


def test_lazy_layers_are_built():
    sums, _ = clipped_gradients(nn.LazyLinear(2), torch.rand(3, 4), torch.arange(3) % 2, ConstantClipping())
    assert sums["weight"].shape == (2, 4)


def test_a_large_batch_is_taken_in_parts_unless_a_limit_is_given():
    model, sizes = linear(), []
    inputs, target = torch.randn(1500, 4), torch.arange(1500) % 4
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    parts, whole = (_gradients.ClippedSum(model, ConstantClipping()) for _ in range(2))
    whole.plan(inputs, target)
    assert_close(parts.add(inputs, target), whole.add(inputs, target, at_a_time=2000))
    assert_close(parts.flat, whole.flat, rtol=1e-4, atol=1e-4)
    assert sizes[-3:] == [1024, 476, 1500]


def test_a_frozen_backbone_is_neither_differentiated_nor_kept(monkeypatch):
    model = network()
    model[1].requires_grad_(False)
    monkeypatch.setattr(_gradients, "gradients_alone", None)
    seen = []
    model[3].register_forward_hook(lambda _, __, output: seen.append(output.requires_grad))
    assert_equals_the_loop(model, torch.rand(4, 16))
    assert not any(seen)


def test_own_criteria_and_soft_labels():
    def focal(logits, target):
        losses = F.cross_entropy(logits, target, reduction="none")
        return (1 - (-losses).exp()) ** 2 * losses

    def not_vectorisable(logits, target):
        return torch.stack([row.logsumexp(0) - row[int(label)] for row, label in zip(logits, target, strict=True)])

    for criterion in (focal, not_vectorisable):
        assert_equals_the_loop(network(), torch.rand(5, 16), criterion=criterion)
    assert_equals_the_loop(network(), torch.rand(5, 16), target=torch.rand(5, 3).double().softmax(1))


RULES = [
    ConstantClipping(0.5),
    ConstantClipping(0.01, normalize=False),
    AutomaticClipping(),
    BoundedAdaptiveClipping(0, initial_bound=1e-9),
]


@pytest.mark.parametrize("clipping", RULES)
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("kind", ["mlp", "cnn", "depthwise", "general"])
def test_one_record_moves_the_sum_by_at_most_the_sensitivity(clipping, bf16, kind):
    model = {
        "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.ReLU(), nn.Linear(9, 3)),
        "cnn": lambda: nn.Sequential(nn.Conv2d(4, 8, 1), nn.GroupNorm(2, 8), nn.Conv2d(8, 32, 3, 1, 1), nn.Flatten()),
        "depthwise": lambda: nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.Flatten()),
        "general": lambda: Custom(lambda m, x: x.flatten(1) @ m.weight, weight=torch.randn(64, 3)),
    }[kind]()
    inputs, target = torch.randn(7, 4, 4, 4), torch.randint(3, (7,))

    def total(first):
        with torch.autocast("cpu", enabled=bf16):
            sums, norms = clipped_gradients(model, torch.cat([first[None], inputs[1:]]), target, clipping)
        assert norms.dtype == flat(sums.values()).dtype == torch.float32
        return flat(sums.values())

    # A record of NaN adds nothing, and keeps the batch's size and so the kernels' rounding.
    without = total(inputs[0] * torch.nan)
    if not bf16:
        others = flat(clipped_gradients(model, inputs[1:], target[1:], clipping)[0].values())
        assert_close(without, others, rtol=1e-3, atol=1e-4)
    for scale in (0, 1e-30, 1e-15, 1, 1e6, 1e18, 1e30, torch.inf):
        assert (total(inputs[0] * scale) - without).norm() <= float(clipping.sensitivity) * (1 + 1e-4)


def test_cancellation_and_underflow_cannot_hide_a_large_gradient():
    def total(model, inputs, scale, bound):
        target = torch.zeros(1, dtype=torch.long)
        sums, _ = clipped_gradients(model, inputs, target, ConstantClipping(bound), lambda z, _: scale * z[:, 0])
        return flat(sums.values()).norm()

    difference = Custom(lambda m, x: m.a(x).diff(dim=1)[:, 0], a=nn.Linear(32, 32, bias=False))
    for _ in range(20):
        twins = 1e5 * torch.randn(1, 1, 32) + 3 * torch.randn(1, 2, 32)
        assert total(difference, twins, 1.0, 1.0) <= 1.001
    assert total(linear(), torch.full((1, 4), 1e18), 1e-24, 1e-9) <= 1.001


def test_empty_batch_gives_zeros():
    sums, norms = clipped_gradients(network(), torch.zeros(0, 16), torch.zeros(0, dtype=torch.long), RULES[0])
    assert norms.shape == (0,)
    assert not flat(sums.values()).any()


def test_dropout_is_neither_refused_nor_disturbed():
    model, inputs, target = network(dropout=0.5), torch.rand(6, 16), torch.arange(6) % 3
    torch.manual_seed(1)
    sums, _ = clipped_gradients(model, inputs, target, ConstantClipping(1e6, normalize=False))
    torch.manual_seed(1)
    F.cross_entropy(model(inputs), target, reduction="sum").backward()
    assert_close(sums, {name: weight.grad for name, weight in model.named_parameters()})


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a(x - x.mean(0)),
        lambda m, x: m.a(x / x.max()),
        lambda m, x: m.a(x) / len(x),
        lambda m, x: F.dropout(m.a(x), 0.2, m.training) / len(x),
        lambda m, x: m.a(x) + m.a(x).detach().roll(1, 0),
        lambda m, x: m.a(x) * torch.arange(1, len(x) + 1)[:, None],
        lambda m, x: F.batch_norm(m.a(x), None, None, training=True),
    ],
)
def test_networks_that_couple_records_are_refused(forward):
    with pytest.raises(ValueError, match="couples records"):
        clipped_gradients(Custom(forward, a=linear()), torch.rand(5, 4), torch.arange(5) % 2, RULES[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_coupling_behind_a_layer_scale_is_refused(dtype):
    model = Custom(lambda m, x: m.a(x + m.scale * x.mean(0)), a=linear(), scale=torch.full((4,), 1e-6)).to(dtype)
    with pytest.raises(ValueError, match="couples records"):
        clipped_gradients(model, torch.rand(5, 4, dtype=dtype), torch.arange(5) % 2, RULES[0])


def test_scaling_integer_inputs_by_the_batchs_maximum_is_refused():
    model = Custom(lambda m, x: m.a(x / x.max()), a=nn.Linear(256, 2))
    with pytest.raises(ValueError, match="couples records"):
        clipped_gradients(model, torch.randint(256, (5, 256), dtype=torch.uint8), torch.arange(5) % 2, RULES[0])


def test_running_statistics_in_a_plain_attribute_are_refused():
    def forward(self, inputs):
        if self.training:
            self.mean = 0.9 * getattr(self, "mean", 0) + 0.1 * inputs.detach().mean(0)
        return self.a(inputs if self.training else inputs - getattr(self, "mean", 0))

    with pytest.raises(ValueError, match="remembers a training pass"):
        clipped_gradients(Custom(forward, a=linear()), torch.rand(5, 4), torch.arange(5) % 2, RULES[0])


def test_the_adaptive_bound_is_not_cast_to_half_precision():
    bound = BoundedAdaptiveClipping(initial_bound=1.001).bfloat16().bound
    assert_close(bound, torch.tensor(1.001), rtol=0, atol=0)


def keep_a_mean(self, inputs):
    self.mean.data.lerp_(inputs.mean(0), 0.01)
    return inputs


def test_a_max_norm_constraint_may_rewrite_its_weight():
    def forward(self, inputs):
        self.a.weight.data = self.a.weight.data.clamp(-0.1, 0.1)
        return self.a(inputs)

    model = Custom(forward, a=linear())
    clipped_gradients(model, torch.randn(5, 4), torch.arange(5) % 2, RULES[0])
    assert model.a.weight.abs().max() <= 0.1


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: Custom(keep_a_mean, mean=torch.zeros(6, 4)).requires_grad_(False), "writes to the parameter"),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4), eps=9.0), "changes the buffer"),
        (lambda: nn.BatchNorm1d(6), "replace_batch_norm"),
        (lambda: nn.InstanceNorm1d(6, track_running_stats=True), "absorb private records"),
        (lambda: nn.Embedding(5, 3, max_norm=1.0), "max_norm"),
        (lambda: Custom(None, _orig_mod=linear()), "torch.compile"),
    ],
)
def test_layers_that_would_leak_are_refused_untouched(layer, message):
    model = nn.Sequential(layer(), nn.Flatten(), nn.Linear(24, 2))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        clipped_gradients(model, torch.rand(5, 6, 4), torch.arange(5) % 2, RULES[0])
    assert_close(model.state_dict(), before)


def test_a_buffer_that_only_real_records_would_change_is_put_back():
    def forward(self, inputs):
        self.largest.copy_(torch.maximum(self.largest, inputs.max()))
        return self.a(inputs)

    model = Custom(forward, a=linear())
    model.register_buffer("largest", torch.tensor(5.0))
    clipped_gradients(model, torch.full((2, 4), 77.0), torch.arange(2), RULES[0])
    assert model.largest == 5


@pytest.mark.parametrize(
    ("criterion", "message"),
    [
        (nn.CrossEntropyLoss(), "reduction='none'"),
        (lambda z, y: F.cross_entropy(z, y, reduction="none") / y.bincount()[y], "couples records"),
        (lambda z, y: F.cross_entropy(z, y).expand(len(y)), "couples records"),
        (lambda z, y: F.cross_entropy(z + z.mean(0) - z.mean(0).detach(), y, reduction="none"), "couples records"),
        (nn.Bilinear(3, 1, 1), "trainable parameters"),
    ],
)
def test_criteria_that_cannot_be_clipped_by_record_are_refused(criterion, message):
    with pytest.raises(ValueError, match=message):
        clipped_gradients(network(), torch.rand(5, 16), torch.arange(5) % 3, RULES[0], criterion)


def test_a_label_out_of_range_is_named():
    with pytest.raises(ValueError, match="out of range for 3 classes"):
        clipped_gradients(network(), torch.rand(2, 16), torch.tensor([0, 3]), RULES[0])


def test_a_single_logit_is_named():
    with pytest.raises(ValueError, match="one per class"):
        clipped_gradients(nn.Linear(4, 1), torch.rand(2, 4), torch.tensor([0, 1]), RULES[0])


def test_timm_batch_norm_keeps_its_activation():
    model = replace_batch_norm(nn.Sequential(timm.layers.BatchNormAct2d(64)))
    inputs = torch.randn(2, 64, 3, 3)
    assert_close(model(inputs), F.group_norm(inputs, 32).relu())


@pytest.mark.gpu
def test_on_a_gpu():
    model = replace_batch_norm(torchvision.models.resnet18(num_classes=3)).double()
    inputs, target = torch.rand(3, 3, 32, 32).double(), torch.arange(3)
    expected = F.normalize(one_at_a_time(model, inputs, target)).sum(0)
    sums, _ = clipped_gradients(model.cuda(), inputs.cuda(), target.cuda(), ConstantClipping(1e-6))
    assert_close(flat(sums.values()).cpu(), expected)
