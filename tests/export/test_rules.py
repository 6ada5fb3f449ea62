"""Each family of rules, as scripted expressions held against torch across a range of sizes."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from modelkiln.contracts.refusal import Refusal
from tests.lifting import agrees, fixed, free, lifted

INPUTS = {
    "x": free("x", [1, 1], [3, 9], axes=["rows", "columns"]),
    "y": free("y", [1, 1], [3, 9], axes=["rows", "columns"]),
    "i": free("i", [1, 1], [3, 9], "int64", axes=["rows", "columns"], low=-9, high=9),
    "j": free("j", [1, 1], [3, 9], "int64", axes=["rows", "columns"], low=1, high=5),
    "p": free("p", [1, 1], [3, 9], axes=["rows", "columns"], low=0.001, high=0.999),
    "v": free("v", [1], [12], axes=["length"]),
    "wave": free("wave", [1, 40], [2, 70], axes=["waves", "samples"]),
    "image": free("image", [1, 4, 5, 5], [2, 4, 12, 13], axes=["batch", None, "height", "width"]),
    "volume": free("volume", [1, 2, 1, 2, 2], [1, 2, 4, 5, 4], axes=[None, None, "d", "h", "w"]),
    "grid": fixed("grid", [1, 3, 4, 5, 3], low=-2.0, high=2.0),
    "kernel": fixed("kernel", [4, 2, 3, 2]),
    "m": free("m", [1, 3, 3], [4, 3, 3], axes=["matrices", None, None]),
}


def scripted(code):
    """A function of whichever of INPUTS the code names. Its last statement is the result."""
    *statements, result = code.split("; ")
    used = [name for name in INPUTS if name in compile(code, "", "exec").co_names]
    body = "".join(f"    {line}\n" for line in [*statements, f"return {result}"])
    names = SimpleNamespace(torch=torch, F=F, inf=math.inf, nan=math.nan)
    unit = torch._C.CompilationUnit()
    resolver = torch._jit_internal.createResolutionCallbackFromEnv(names)
    unit.define(f"def f({', '.join(used)}):\n{body}", resolver)
    return unit.find_function("f"), *(INPUTS[name] for name in used)


def each(*lines):
    return pytest.mark.parametrize("code", lines)


@each(
    "i // j, i % j, i // -j, i % -j, torch.fmod(i, j), torch.div(i, j, rounding_mode='trunc')",
    "x // 0.3, x % -0.7, torch.fmod(x, y), torch.round(i / 2), x.trunc(), x.round(decimals=1)",
    "i + 0.5, i / j, (i > 0) + (j > 2), (i > 0) * 2, i.to(torch.uint8) + 200, i.int() * j",
    "i**3, (j + 1000) ** 6, j**i, torch.pow(i, j), torch.pow(-1, i * 33), i**0, 2**j",
    "i << j, i >> j, i & j, i | 6, i ^ j, ~i, ~(i > 0)",
    "torch.atan2(i.float(), j - 3.0), torch.hypot(x * 1e25, y), torch.copysign(x, i)",
    "torch.log1p(p * 1e-6) * 1e6, torch.expm1(x * 1e-6) * 1e6, x.clamp(0.5, -0.5), i.clamp(0.5)",
    "a = x.log(); torch.fmax(a, y), torch.fmin(y, a), a.nan_to_num(2.0), a.nansum(1), a.sign()",
    "F.hardtanh(i, -2.5, 3.5), F.relu(i), F.gelu(x, approximate='tanh'), F.elu(x), F.mish(x)",
    "F.softplus(x * 30, 2), F.logsigmoid(x * 60), x.softmax(0), x.log_softmax(1), F.glu(image, 1)",
)
def test_arithmetic(code):
    agrees(*scripted(code))


@each(
    "torch.erfc(x * 2).log(), torch.special.erfcx(x), torch.special.log_ndtr(x * 9)",
    "torch.erfinv(p * 2 - 1), torch.special.ndtri(p), torch.special.ndtri(p * 1e-20)",
    "torch.lgamma(p + i), torch.digamma(p * 0.2 + i), torch.lgamma(j * 40), torch.digamma(j)",
)
def test_special_functions(code):
    agrees(*scripted(code))


@each(
    "x.sum(1), (i > 0).sum(), i.prod(0), x.mean([0, 1], True), i.max(1), i.argmin(), i.all(0)",
    "x.var(1), x.std(0, False), torch.var_mean(x, 1, correction=2), x.logsumexp(1), x.norm(3, 1)",
    "x.cumprod(1), j.cumprod(0), i.cummax(1), x.logcumsumexp(1), (i > 0).cumsum(1)",
    "x.median(), i.median(1), x.kthvalue(1, 0), i.sort(stable=True, descending=True), x.topk(1)",
    "x.log().nanmedian(1)[0], x.log().nanmedian(), j.mode(1)[0], torch.quantile(x, 0.3, 1)",
    "q = torch.tensor([0.0, 0.3, 1.0]); x.log().nanquantile(q, 1, True), x.log().quantile(q)",
    "x.quantile(0.4, 0, interpolation='midpoint'), x.quantile(0.5, 1, interpolation='nearest')",
    "torch.unique(i, True, True, True), torch.unique_consecutive(j, True, True), torch.isin(i, j)",
)
def test_reductions_and_sorting(code):
    agrees(*scripted(code))


@each(
    "x[:, -3:], x[1:, ::2], x[:, 5:2], x.flip(1), x.roll(4, 1), x.roll(-2), x.repeat(2, 1, 2)",
    "x.tril(-1), x.diagonal(1), v.diag(-1), torch.diag_embed(x, 1, 0, 2), wave.unfold(1, 7, 3)",
    "x.tensor_split(3, 1), x.tensor_split([2, 4], 1), image.chunk(3, 1), image.split([1, 3], 1)",
    "F.pad(image, [2, -1, 0, 3], 'reflect'), F.pad(image, [-1, 2, 3, -2], 'circular')",
    "F.pad(image, [1, 2, -1, 0], 'replicate'), F.pad(i, [2, 0], value=7.0)",
    "F.pixel_shuffle(image, 2), F.pixel_shuffle(image.long(), 2), F.channel_shuffle(image, 2)",
    "torch.arange(0.5, x.size(1), 0.7), torch.linspace(-1, 1, x.size(1)), torch.eye(x.size(0), 2)",
)
def test_shapes_and_creation(code):
    agrees(*scripted(code))


@each(
    "x[x > 0], x[:, i[0] % x.size(1)], image[:, j % 4, :, -j], (i > 0).nonzero(), x[i[:, 0] > 0]",
    "a = x.clone(); a[i > 0] = y[i > 0]; a[i < -3] = 2.0; a, x.masked_scatter(i > 0, y)",
    "k = j % x.size(1); x.gather(1, k.int()), x.scatter_add(1, k, y), x.put(k, y, True)",
    "k = j % x.size(1); x.scatter_reduce(1, k, y, 'amax', include_self=False)",
    "x.slice_scatter(y[:, ::2], 1, step=2), x.select_scatter(y[0], 0, -1)",
    "torch.searchsorted(v.sort()[0], x), torch.bucketize(x, v)",
    "torch.searchsorted(i, j, right=True)",
    "torch.bucketize(i, torch.tensor([-2, 0, 0, 5]), right=True), F.one_hot(j), j[0].bincount()",
    "torch.histc(x, 5), torch.histc(x, 4, -1, 1), torch.nonzero_static(i > 4, size=4)",
    "x.repeat_interleave(j[0] - 1, 1), x.repeat_interleave(2, 0)",
    "k = j[0]; torch.embedding_bag(kernel.view(6, 8), k, k[:1] * 0, False, 1, False, None)[0]",
)
def test_indexing_and_counting(code):
    agrees(*scripted(code))


@each(
    "x @ y.t(), i @ j.t(), torch.addmm(j[:, :1], i, j.t(), beta=2.5), torch.addbmm(m[0], m, m)",
    "torch.einsum('bi,bj', x, y), torch.einsum('...ii->...i', m), torch.kron(x, m)",
    "torch.cross(m, m.flip(2)), torch.linalg.cross(m, m.flip(2)), torch.linalg.matrix_power(m, 3)",
    "torch.cdist(x, y, 1.0), torch.cdist(wave.t(), wave.t() + 9), torch.pdist(x.t())",
    "a = m + 5 * torch.eye(3).flip(0); a.inverse(), torch.linalg.solve(a, m), a.det(), a.slogdet()",
    "a = m @ m.mT + torch.eye(3); c = torch.linalg.cholesky(a); c, torch.cholesky_solve(m, c)",
    "a = m + 5 * torch.eye(3); torch.linalg.solve_triangular(a, m, upper=True, left=False)",
    "torch.linalg.inv_ex(m * torch.tensor([1, 0, 1]))[1], (m * 0).det()",
)
def test_linear_algebra(code):
    agrees(*scripted(code))


@each(
    "F.conv2d(image, kernel, None, 1, 'same', [2, 1], 2)",
    "F.conv2d(image[0], kernel, None, 2, 1, 1, 2)",
    "F.conv_transpose2d(image, kernel, kernel[0, :, 0, 0], 2, 1, 1)",
    "F.conv_transpose2d(image, kernel, kernel[0, :, 0, 0], [1, 2], [1, 0], [2, 2], 1, 3)",
    "F.fold(F.unfold(image, [2, 3], 1, 1, 2), image.shape[2:], [2, 3], 1, 1, 2)",
    "F.max_pool2d(image, 3, 2, 1, ceil_mode=True), F.max_pool2d(image.long(), 2, 2, 1, 2)",
    "F.max_pool2d(-kernel.abs(), 2, ceil_mode=True), F.max_pool2d(image, 2, 2, 0, 2, True)",
    "F.avg_pool2d(image, 3, 2, 1, True), F.avg_pool2d(image, 3, 2, 1, False, False)",
    "a, k = F.max_pool2d_with_indices(image, 2); F.max_unpool2d(a, k, 2, None, 0, image.shape[2:])",
    "F.adaptive_avg_pool2d(image, [3, 7]), F.adaptive_max_pool2d_with_indices(image, [4, 6])",
    "F.interpolate(volume, scale_factor=0.6, mode='area')",
    "F.interpolate(image, scale_factor=1.7), F.interpolate(image, [7, 9], mode='nearest-exact')",
    "F.interpolate(image, None, 0.7, 'bilinear')",
    "F.interpolate(image, [9, 4], None, 'bicubic', True)",
    "F.interpolate(image, [4, 15], mode='bicubic', antialias=True)",
    "F.grid_sample(image, F.affine_grid(image[:, 0, :2, :3], image.shape, False), 'bilinear')",
    "F.grid_sample(volume, grid), F.grid_sample(volume, grid, 'nearest', 'border', True)",
    "F.grid_sample(volume, grid, 'bilinear', 'reflection', True)",
    "F.grid_sample(volume, grid, 'bilinear', 'reflection', False)",
    "F.group_norm(image, 2), F.instance_norm(image), F.layer_norm(x, [x.size(1)])",
)
def test_images(code):
    agrees(*scripted(code))


@each(
    "z = torch.complex(x, y); z * z.conj(), z / (z + 9), z.abs(), z.angle(), z.exp(), z @ z.t()",
    "z = torch.polar(p, y); z.sum(1), torch.cat([z, x]), z[:, ::2], z.sqrt(), z * 2j + 1, z.mH",
    "torch.fft.rfft(x), torch.fft.fft(x, 6, 0, 'ortho'), torch.fft.ifft2(torch.complex(x, y))",
    "torch.fft.irfft2(torch.fft.rfft2(image) * 2, image.shape[2:]), torch.fft.fftshift(x)",
    "torch.fft.hfft(torch.complex(x, y), 7), torch.fft.ihfft2(x), torch.fft.rfftfreq(x.size(1))",
    "n = x.size(1); torch.hamming_window(n), torch.hann_window(n, False), torch.blackman_window(n)",
    "torch.fft.irfft(torch.fft.rfft(x, 4096), 4096)",
    "w = torch.hann_window(16); wave.stft(16, 4, 16, w, return_complex=True).istft(16, 4, 16, w)",
)
def test_complex_values_and_transforms(code):
    agrees(*scripted(code))


@each(
    "torch.lerp(x, y, p), torch.addcmul(x, y, p, value=2), torch.logaddexp(x, y), x.xlogy(p)",
    "F.cosine_similarity(x, y), F.normalize(x), F.smooth_l1_loss(x, y), torch.outer(v, v)",
    "x.movedim(0, 1), torch.hstack([x, y]), x.tile([2]), torch.diff(wave), x.rot90()",
    "torch.diff(x, 0, 0, x, x), torch.diff(x, 2, 0, x, x)",
    "a = x.clone(); a[0].lerp_(y[0], 0.3); a.addcdiv_(y, p); a.swapaxes(0, 1)[0].zero_(); a",
    "torch.squeeze_copy(image).sum(0).flatten()",
    "a = x[x > 0]; torch.lerp(a, a * 2, 0.5), torch.atleast_2d(a)",
)
def test_pytorchs_decompositions_stand_in_for_missing_rules(code):
    agrees(*scripted(code))


@each(
    "torch.linalg.svdvals(x), torch.linalg.eigvalsh(m, 'U'), torch.linalg.matrix_norm(m, 'nuc')",
    "torch.linalg.pinv(x), torch.linalg.matrix_rank(torch.cat([x, x]), atol=1e-4, rtol=None)",
    "torch.linalg.qr(x), torch.linalg.qr(x.t(), 'complete'), torch.matrix_exp(m)",
    "a, at = torch.linalg.lu_factor(m); torch.linalg.lu(x), torch.linalg.lu_solve(a, at, m.mT)",
    "a = torch.outer(v, v) + torch.eye(len(v)); a.inverse(), a.logdet(), torch.linalg.cholesky(a)",
    "torch.cov(wave[0]), torch.corrcoef(m.flatten(1).repeat(2, 1)), torch.cov(v, correction=0)",
    "torch.i0(x), torch.special.i0e(x * 20), torch.special.i1e(x * 20), torch.special.i1(x)",
    "w = y[:, None]; F.conv1d(x, w, None, 1, 1, 1, len(x)), F.conv_transpose1d(x, w, None, 2)",
    "torch.special.legendre_polynomial_p(x, j-2), torch.special.hermite_polynomial_h(x, 3)",
    "torch.linalg.tensorinv(m[0, :, :, None], 1)",
    "torch.fft.fft(v, 2053), torch.fft.rfft(v, 500 * len(v))[:9]",
)
def test_algorithms_that_serve_free_sizes(code):
    agrees(*scripted(code))


def test_singular_values_of_a_large_ill_conditioned_matrix():
    left, right = (torch.linalg.qr(torch.randn(96, 96))[0] for _ in range(2))
    matrix = left * torch.logspace(0, -5, 96) @ right * 1e20
    model = lifted(scripted("torch.linalg.svdvals(x)")[0], fixed("x", [96, 96]))
    np.testing.assert_allclose(model.run(x=matrix)[0], torch.linalg.svdvals(matrix), 2e-4, 1e14)


def test_a_row_that_may_attend_to_nothing_is_zero():
    code = "F.scaled_dot_product_attention(m, m, m, m > 0.5)"
    model = agrees(*scripted(code))
    assert not model.run(m=np.full([1, 3, 3], -1, np.float32))[0].any()


@each(
    "torch.linalg.svd(m)",
    "F.avg_pool2d(image.long(), 2)",
    "F.conv2d(image.long(), kernel.long(), None, 1, 0, 1, 2)",
    "F.max_pool1d(x, 2, 1, 1, 2)",
    "x + torch.rand_like(x)",
    "F.dropout(x, 0.5, True)",
)
def test_what_has_no_faithful_form_is_refused_with_a_reason(code):
    with pytest.raises(Refusal) as refusal:
        lifted(*scripted(code))
    assert "Error" not in str(refusal.value)
