"""Small functions that between them reach every lowering. Sizes divide badly by 2, 3 and 4."""

import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

from shardwright._runtime.kernels.attention import modified_attention
from shardwright._runtime.kernels.experts import experts
from shardwright._runtime.kernels.products import grouped_linear
from shardwright._runtime.kernels.scans import Scan, scan

sdpa = F.scaled_dot_product_attention


def ints(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(0))


def band(size, window):
    behind = torch.arange(size)[:, None] - torch.arange(size)
    return (behind >= 0) & (behind < window)


def chunks(size, chunk):
    own = torch.arange(size) // chunk
    return band(size, size) & (own[:, None] == own)


def additive(mask):
    return torch.zeros(mask.shape, dtype=torch.float64).masked_fill(~mask, -torch.inf)


def scanning(kind, **settings):
    return lambda *tensors: scan(list(tensors), 0, *Scan(kind, torch.float64, **settings))


def negative(*shape):
    """A trained tensor of logarithms of decays."""
    values = -torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return values.requires_grad_()


def rotary(x):
    angle = torch.arange(20, dtype=x.dtype).view(5, 4)
    return x * angle.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angle.sin()


def in_place(x, y):
    x = x.clone()
    row, turned = x[1], x.t()
    x[:, 1:3] += y[:, :2]
    turned[0].mul_(2)
    x.narrow(1, -3, 2).neg_()
    x.view(-1)[7] = 3.0
    x[x < -1] = 0.5
    x[:, 1:5:3] = y[:, 3:]
    x[:, 7::3] = y[:, 5:]  # Nothing.
    return x, row


def without_gradient(x, y):
    with torch.no_grad():
        scale = x.to(x.dtype).contiguous().abs()  # The first two return x itself.
    with torch.inference_mode():
        shift = y.sin()
    return x * scale + shift + y.detach() * y


def complex_rotary(x):
    angle = torch.arange(10, dtype=x.dtype).view(5, 2)
    turns = torch.polar(torch.ones_like(angle), angle)
    return torch.view_as_real(torch.view_as_complex(x.view(3, 5, 2, 2)) * turns).flatten(2)


def complex_functions(x, y):
    z, w = torch.view_as_complex(x), torch.polar(y.exp(), y)
    return (z * w.conj() + w).abs(), (z / w - 2j).angle(), torch.where(y > 0, z, w).exp().imag


def spectral_convolution(x, weight):
    spectrum = torch.fft.rfft(x)
    kept = torch.zeros(2, 3, 4, dtype=spectrum.dtype)
    kept[..., :2] = torch.einsum("bix,iox->box", spectrum[..., :2], torch.view_as_complex(weight))
    return torch.fft.irfft(kept, 6)


def filled_by_rows(x, rows, mask):
    filled = x.clone()
    filled[mask] = rows[:4]
    return filled, x.masked_scatter(mask[..., None].expand_as(x), rows)


PAIRS = torch.arange(6) // 2
PLACES = torch.tensor([[0, 1, 1], [0, 0, 0], [1, 0, 1]]).bool()
LABELS = torch.tensor([[-100, -100, -100, -100, -100], [6, 0, -100, 2, 3], [1, 1, 5, 4, -100]])
CLASS_WEIGHTS = torch.arange(1.0, 8.0, dtype=torch.float64)
QKV = [(2, 6, 5, 4), (2, 2, 5, 4), (2, 2, 5, 3)]

# A function, and for each argument the shape of a trained tensor or a tensor to use as it is.
CASES = {
    "matmul": (torch.matmul, (2, 3, 5), (5, 7)),
    "matmul_broadcast": (torch.matmul, (3, 1, 2, 5), (2, 5, 3)),
    "matmul_vectors": (lambda a, b, c: (a @ b, torch.dot(b, c)), (3, 5), (5,), (5,)),
    "linear": (F.linear, (3, 2, 5), (7, 5), (7,)),
    "linear_thin": (F.linear, (3, 2), (2, 2), (2,)),
    "addmm": (torch.addmm, (7,), (3, 5), (5, 7)),
    "baddbmm": (
        lambda c, a, b: torch.baddbmm(c, a, b, beta=2, alpha=3),
        (3, 2),
        (2, 3, 5),
        (2, 5, 2),
    ),
    "einsum": (lambda a, b: torch.einsum("...ij,jk->k...", a, b), (2, 3, 5), (5, 3)),
    "einsum_of_three": (lambda *x: torch.einsum("ij,jk,kl->il", *x), (2, 3), (3, 5), (5, 2)),
    "grouped_linear": (lambda *x: grouped_linear(*x), (5, 1, 3), (3, 5, 3), ints(3, 5, 2)),
    "experts": (
        lambda *x: experts(*x, "silu"),
        (5, 3),
        (4, 10, 3),
        (4, 3, 5),
        ints(4, 5, 2),
        (5, 2),
    ),
    "experts_without_a_gate": (
        lambda *x: experts(*x, "gelu"),
        (2, 3, 3),
        (2, 2, 3),
        (2, 3, 2),
        ints(2, 2, 3, 1),
        (2, 3, 1),
    ),
    "experts_of_gpt_oss": (
        lambda *x: experts(*x[:5], "silu", True, True, False, 1.5, 1.702, *x[5:]),
        *[(5, 3), (4, 3, 10), (4, 5, 3), ints(4, 5, 2), (5, 2), (4, 10), (4, 3)],
    ),
    "experts_that_weigh_their_input": (
        lambda *x: experts(*x, "silu", transposed=True, weigh_input=True),
        *[(5, 3), (3, 3, 4), (3, 2, 3), ints(3, 5, 2), (5, 2)],
    ),
    "experts_with_biases_and_no_gate": (
        lambda *x: experts(*x[:5], "relu2", first_bias=x[5], second_bias=x[6]),
        *[(5, 3), (2, 2, 3), (2, 3, 2), ints(2, 5, 1), (5, 1), (2, 2), (2, 3)],
    ),
    "causal_conv": (scanning("causal_conv", activation="silu"), (2, 4, 5), (5, 1, 3), (5,)),
    "selective_scan": (
        scanning("selective_scan"),
        *[(2, 4, 5), (2, 4, 5), negative(5, 3), (2, 4, 3), (2, 4, 3), (5,), (5,), (2, 4, 5)],
    ),
    "chunked_scan": (
        scanning("chunked_scan"),
        *[(2, 4, 6, 2), (2, 4, 6), negative(6), (2, 4, 2, 3), (2, 4, 2, 3), (6,), (6,)],
    ),
    "delta_rule": (
        scanning("gated_delta_rule"),
        *[(2, 4, 2, 3), (2, 4, 2, 3), (2, 4, 6, 2), negative(2, 4, 6), (2, 4, 6)],
    ),
    "delta_rule_by_channel": (
        scanning("gated_delta_rule"),
        *[(1, 4, 2, 3), (1, 4, 2, 3), (1, 4, 2, 2), negative(1, 4, 2, 3), (1, 4, 2)],
    ),
    "attention_chunks": (lambda *x: sdpa(*x, attn_mask=chunks(11, 3)), *[(1, 2, 11, 2)] * 3),
    "attention_latent": (
        lambda q, k, shared, v: sdpa(
            q, torch.cat([k, shared.expand(-1, 3, -1, -1)], -1), v, is_causal=True
        ),
        *[(1, 3, 5, 5), (1, 3, 5, 3), (1, 1, 5, 2), (1, 3, 5, 4)],
    ),
    "attention_sinks": (
        lambda q, k, v, sinks: modified_attention(q, k, v, additive(band(5, 2)), sinks, 0.3, 0.0),
        *[*QKV, (6,)],
    ),
    "attention_sinks_balanced": (
        lambda q, k, v, sinks: modified_attention(q, k, v, additive(band(24, 24)), sinks, 1.0, 0.0),
        *[*[(1, 1, 24, 2)] * 3, (1,)],
    ),
    "attention_capped": (
        lambda *x: modified_attention(*x, additive(band(5, 3)), None, 0.7, 1.5),
        *QKV,
    ),
    "attention_capped_with_sinks_and_a_bias": (
        lambda *x: modified_attention(*x, 0.7, 1.5),
        *[(1, 3, 5, 4), (1, 3, 7, 4), (1, 3, 7, 2), (3, 5, 7), (3,)],
    ),
    "attention_balanced": (
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        *[(1, 1, 24, 2)] * 3,
    ),
    "conv": (lambda x, w, b: F.conv2d(x, w, b, 2, 1, 1, 2), (3, 6, 5, 4), (10, 3, 3, 2), (10,)),
    "conv_same": (lambda x, w: F.conv1d(x, w, padding="same"), (3, 2, 5), (5, 2, 3)),
    "conv_transpose": (
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1, 2),
        (3, 6, 3, 2),
        (6, 2, 3, 3),
        (4,),
    ),
    "pools": (
        lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2, ceil_mode=True)),
        (3, 2, 5, 5),
    ),
    "resize": (
        lambda x: (
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, 2),
            F.adaptive_avg_pool2d(x, (2, 5)),
            F.interpolate(x, scale_factor=(1, 2), mode="bilinear"),
        ),
        (3, 2, 3, 5),
    ),
    "arithmetic": (lambda a, b: (a + b, a.sub(b, alpha=2), a * b, a / b, -a, a * a), (3, 5), (5,)),
    "numbers": (lambda a: (a + 1, 2 - a, a * 3, a / 4, 5 / a, a**2, 2**a, a % 0.3), (3, 5)),
    "integers": (
        lambda a, n: (a + n, a * n, n * 0.5, n // 2, (n > 1) & (n < 4)),
        (3, 5),
        ints(5, 3, 5),
    ),
    "activations": (
        lambda x: (x.relu(), F.gelu(x), F.silu(x), x.tanh(), x.clamp(0, 1), F.hardswish(x)),
        (3, 5),
    ),
    "selection": (
        lambda a, b: (torch.where(a > 0, a, b), a.masked_fill(b > 0, -2), torch.maximum(a, b)),
        (3, 5),
        (5,),
    ),
    "cast": (lambda x: (x.float().double(), x.long()), (3, 5)),
    "no_gradient": (without_gradient, (3, 5), (3, 5)),
    "in_place": (in_place, (3, 6), (3, 5)),
    "reshape": (lambda x: (x.view(3, 2, 5).permute(2, 0, 1).exp(), x.view(5, 6).sin()), (3, 10)),
    "cut": (
        lambda x: (x[1:, ::2], x[-1], *x.split([2, 4], 1), *x.chunk(3, 1), *x.unbind()),
        (3, 6),
    ),
    "cut_off_nothing": (lambda x: x.tensor_split([6], 1)[0].sin(), (3, 6)),
    "join": (lambda a, b: (torch.cat([a, b], 1), torch.stack([a, b], -1)), (3, 5), (3, 5)),
    "repeat": (lambda x: (x.expand(3, 2, 5), x.repeat(2, 3, 1), x.repeat_interleave(2, 0)), (2, 5)),
    "pad": (lambda x: (F.pad(x, (1, 2), value=3), F.pad(x, (2, 0), "reflect")), (3, 2, 5)),
    "reorder": (lambda x: (x.flip(1), x.roll(2, 2), x.roll(1), x.tril()), (3, 2, 5)),
    "sums": (
        lambda x: (x.sum(), x.sum((0, 2)), x.mean(-1, True), x.mean(), (x > 0).sum(1)),
        (3, 2, 5),
    ),
    "extremes": (
        lambda x: (x.round().amax((0, 2)), x.min(), x.logsumexp(1), x.long().amin(0)),
        (3, 2, 5),
    ),
    "others": (
        lambda x: (x.prod(1), x.var(-1), x.norm(dim=0), (x > 0).any(2), x.cumsum(2)),
        (3, 2, 5),
    ),
    "positions": (
        lambda x: (x.argmax(1), x.argmin(), *x.topk(2), *x.sort(0), *x.max(1)),
        (3, 2, 5),
    ),
    "softmax": (lambda x: (x.softmax(-1), x.log_softmax(1)), (3, 2, 5)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x + 1e3, (2, 5), w, b), (3, 2, 5), (2, 5), (2, 5)),
    "layer_norm_bare": (lambda x, b: F.layer_norm(x, (5,), None, b), (3, 5), (5,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (5,), w), (3, 2, 5), (5,)),
    "rms_spelled": (lambda x, w: w * (x * (x.pow(2).mean(-1, True) + 0.1).rsqrt()), (3, 5), (5,)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (3, 6, 5), (6,), (6,)),
    "group_norm_even": (lambda x, w: F.group_norm(x, 6, w), (2, 12, 2), (12,)),
    "instance_norm": (F.instance_norm, (2, 3, 5, 2)),
    "batch_norm": (nn.BatchNorm2d(5), (3, 5, 2, 3)),
    "batch_norm_frozen": (nn.BatchNorm1d(5).eval(), (3, 5)),
    "batch_norm_bare": (nn.BatchNorm1d(5, affine=False, track_running_stats=False), (3, 5, 2)),
    "embedding": (lambda w, i: F.embedding(i, w, 3), (7, 5), ints(7, 3, 5)),
    "index": (
        lambda x, i: (x.index_select(1, i[0]), x[:, i - 2], x[i, :, i], x[:, i, i - 1]),
        (3, 5, 3),
        ints(3, 2, 5),
    ),
    "index_by_row": (lambda x, i: x[torch.arange(3), i - 2], (3, 5, 2), ints(5, 3)),
    "gather": (lambda x, i: (x.gather(1, i), x.gather(1, i[:2])), (3, 5, 2), ints(5, 3, 7, 2)),
    "scatter": (
        lambda x, s, i: (x.scatter_add(1, i, s), x.scatter(1, i[:, :1], 2.0)),
        (3, 5),
        (3, 7),
        ints(5, 3, 7),
    ),
    "scatter_to_zeros": (
        lambda s, i: s.new_zeros(3, 5).scatter_add(1, i, s),
        (3, 7),
        ints(5, 3, 7),
    ),
    "cross_entropy": (lambda x, y: F.cross_entropy(x.view(-1, 7), y.view(-1)), (3, 5, 7), LABELS),
    "cross_entropy_options": (
        lambda x, y: [
            F.cross_entropy(x, y, CLASS_WEIGHTS, reduction=reduction, label_smoothing=0.1)
            for reduction in ("mean", "sum", "none")
        ],
        (3, 7, 5),
        LABELS,
    ),
    "decomposed_losses": (
        lambda x, y, t: (
            F.nll_loss(x, y[:, 2]),
            F.mse_loss(x, t),
            F.cross_entropy(x, t.softmax(1)),
        ),
        (3, 7),
        LABELS,
        (3, 7),
    ),
    "saturated_losses": (
        lambda x, t: (
            F.binary_cross_entropy((x * 200).sigmoid(), t.sigmoid().detach()),
            F.binary_cross_entropy_with_logits(
                x * 2000, t, pos_weight=t[0].detach(), reduction="sum"
            ),
            F.smooth_l1_loss(x, t, reduction="none"),
        ),
        (3, 5),
        (3, 5),
    ),
    "attention": (lambda *x: sdpa(*x, enable_gqa=True), *QKV),
    "attention_causal": (lambda *x: sdpa(*x, is_causal=True, scale=0.3, enable_gqa=True), *QKV),
    "attention_window": (lambda *x: sdpa(*x, attn_mask=band(5, 2), enable_gqa=True), *QKV),
    "attention_bias": (sdpa, (2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 4), (3, 5, 7)),
    "attention_padding": (sdpa, *[(3, 5, 4)] * 3, ints(4, 3, 1, 5) > 0),
    "rotary": (rotary, (3, 2, 5, 4)),
    "complex_rotary": (complex_rotary, (3, 5, 4)),
    "complex_functions": (complex_functions, (3, 5, 2), (5,)),
    "fourier": (
        lambda x: (torch.fft.fft2(x, norm="ortho").real, torch.fft.hfft(x, 4, 1)),
        (3, 2, 5),
    ),
    "spectral_convolution": (spectral_convolution, (2, 2, 6), (2, 3, 2, 2)),
    "search_sorted": (
        lambda x, y: (
            torch.searchsorted(x.detach(), y, side="right", sorter=x.detach().sort().indices),
            torch.bucketize(y, torch.linspace(-1, 1, 4), out_int32=True),
        ),
        (3, 4),
        (3, 5),
    ),
    "index_add": (
        lambda x, s, i: (x.index_add(1, i, s), x.index_add(1, PAIRS, s * x[:, PAIRS])),
        (2, 3),
        (2, 6),
        ints(3, 6),
    ),
    "running_extremes": (lambda x: (*x.cummax(1), *x.cummin(-1)), (3, 2, 5)),
    "unfold": (lambda x: x.unfold(1, 3, 2), (3, 7, 2)),
    "vmap": (
        lambda x, i: torch.vmap(lambda row, k: row[k] * row.sum())(x, i),
        (3, 5),
        ints(5, 3, 2),
    ),
    "masked_scatter": (filled_by_rows, (3, 3, 2), (5, 2), PLACES),
    "dropout_at_rest": (nn.Dropout(0.5).eval(), (3, 5)),
}


class Case(nn.Module):
    """Holds a case's arguments, so that the float ones get gradients. Its input is not used."""

    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.function, *arguments = CASES[name]
        self.count = len(arguments)
        for index, each in enumerate(arguments):
            drawn = not isinstance(each, torch.Tensor)
            value = torch.randn(each, dtype=torch.float64) if drawn else each.detach()
            trained = drawn or each.requires_grad
            setattr(self, f"x{index}", nn.Parameter(value, trained))
        self.double()

    def forward(self, batch):
        return self.function(*(getattr(self, f"x{index}") for index in range(self.count)))
