import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps
from scipy import stats
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from vpet_fast.data import augment as A
from vpet_fast.errors import VPetError

KEY = torch.tensor(7)


def enhance(kind):
    """Blended in float64 and truncated: some versions of PIL truncate, as the paper's did, and some round."""

    def apply(image, m):
        enhancer, factor = kind(image), 0.05 + 0.9 * m
        plain = np.float64(enhancer.degenerate)
        blended = np.floor(plain + factor * (np.float64(image) - plain))
        assert np.abs(blended - enhancer.enhance(factor)).max() <= 1
        return Image.fromarray(blended.astype(np.uint8))

    return apply


def affine(place, in_sides):
    def apply(image, m):
        matrix = [1, 0, 0, 0, 1, 0]
        matrix[place] = (0.6 * m - 0.3) * (image.width if in_sides else 1)
        return image.transform(image.size, Image.Transform.AFFINE, matrix)

    return apply


# operation: (PIL's at magnitude m, the levels by which a pixel may differ)
# Two roundings of a factor may truncate to either side of a whole number, which costs at most one level.
ORACLES = {
    A.IDENTITY: (lambda image, m: image, 0),
    A.AUTO_CONTRAST: (lambda image, m: ImageOps.autocontrast(image), 1),
    A.EQUALIZE: (lambda image, m: ImageOps.equalize(image), 0),
    A.BRIGHTNESS: (enhance(ImageEnhance.Brightness), 1),
    A.CONTRAST: (enhance(ImageEnhance.Contrast), 1),
    A.POSTERIZE: (lambda image, m: ImageOps.posterize(image, int(4 + 4 * m)), 0),
    A.SOLARIZE: (lambda image, m: ImageOps.solarize(image, 256 * m), 0),
    A.COLOUR: (enhance(ImageEnhance.Color), 1),
    A.SHARPNESS: (enhance(ImageEnhance.Sharpness), 1),
    A.ROTATE: (lambda image, m: image.rotate(60 * m - 30), 0),
    A.SHEAR_X: (affine(1, False), 0),
    A.SHEAR_Y: (affine(3, False), 0),
    A.TRANSLATE_X: (affine(2, True), 0),
    A.TRANSLATE_Y: (affine(5, True), 0),
}


def images(count, size, seed=0):
    """Noise with a range and a skew of its own in each channel. The first image is flat."""
    generator = torch.Generator().manual_seed(seed)
    low, span, skew = torch.rand(3, count, 3, 1, 1, generator=generator)
    span[0] = 0
    values = torch.rand(count, 3, size, size, generator=generator) ** (0.3 + 2 * skew)
    return (256 * (0.4 * low + span * values)).clamp(max=255).byte()


def with_pil(pixels, op, magnitude):
    image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    return torch.from_numpy(np.array(ORACLES[int(op)][0](image, float(magnitude)))).permute(2, 0, 1)


@pytest.mark.parametrize("size", [2, 37, 224])
@pytest.mark.parametrize("op", A.OPERATIONS)
def test_operation_agrees_with_pil(op, size):
    pixels = images(10, size)
    magnitudes = A.draw(KEY, 10).magnitudes[:, 0].clone()
    magnitudes[-2:] = torch.tensor([0, 1 - 2**-24])
    rounds = A.plan(torch.full((1, 10), op), magnitudes[None], size)
    ours = A.operate(pixels.clone(), A.Round(*(field[0] for field in rounds)))
    theirs = torch.stack([with_pil(x, op, m) for x, m in zip(pixels, magnitudes, strict=True)])
    error = (ours.int() - theirs).abs()
    assert error.max() <= ORACLES[op][1]
    assert error.float().mean() <= 0.05


@pytest.mark.parametrize("flip", [True, False])
@pytest.mark.parametrize(
    ("kind", "left_out"), [("strong", ()), ("mild", (A.AUTO_CONTRAST, A.EQUALIZE, A.SOLARIZE, A.COLOUR))]
)
def test_a_view_is_flip_then_three_operations_then_cutout(flip, kind, left_out):
    pixels, size = images(200, 24), 24
    draws, ours = A.draw(KEY, 200), A.augment(pixels, KEY, kind, flip)
    exact = [i for i in range(200) if not any(ORACLES[op][1] for op in draws.operations[i].tolist())]
    assert len(exact) > 30
    for i in exact:
        x = pixels[i].flip(2) if flip and draws.flipped[i] else pixels[i].clone()
        for op, magnitude in zip(draws.operations[i], draws.magnitudes[i], strict=True):
            x = x if op in left_out else with_pil(x, op, magnitude)
        side, cx, cy = (draws.cutout[i] * torch.tensor([size / 2, size, size])).tolist()
        across, down = (slice(max(0, round(c - side / 2)), round(c + side / 2)) for c in (cx, cy))
        x[:, down, across] = torch.tensor([125, 123, 114])[:, None, None]
        assert ours[i].equal(x)


def test_weak_only_flips_and_none_does_nothing():
    pixels = images(40, 9)
    flipped = A.draw(KEY, 40).flipped[:, None, None, None]
    assert A.augment(pixels, KEY, "weak", True).equal(pixels.flip(3).where(flipped, pixels))
    assert A.augment(pixels, KEY, "weak", False).equal(pixels)
    assert A.augment(pixels, KEY, "none", True).equal(pixels)
    with pytest.raises(VPetError, match="heavy"):
        A.augment(pixels, KEY, "heavy", True)


def test_draws_are_uniform_and_independent():
    draws = [A.draw(torch.tensor(key), 500) for key in range(80)]
    flipped, operations, magnitudes, cutout = (torch.cat(x) for x in zip(*draws, strict=True))
    n, level = len(flipped), 1e-4
    assert stats.binomtest(int(flipped.sum()), n).pvalue > level
    triples = (operations * torch.tensor([1, 14, 196])).sum(1)  # with replacement: all are equally likely
    assert stats.chisquare(triples.bincount(minlength=14**3)).pvalue > level
    for column in torch.cat([magnitudes, cutout], 1).T:
        assert stats.kstest(column, "uniform").pvalue > level
    table = torch.cat([flipped[:, None], operations, magnitudes, cutout], 1)
    neighbours = torch.cat([table, table.roll(1, 0), table.roll(500, 0)], 1)  # next image, next key
    assert (neighbours.T.corrcoef() - torch.eye(30)).abs().max() < 5 / n**0.5


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 2**32 - 1))
def test_masking_equals_selecting_and_spares_the_input(count, size, key):
    pixels, key = images(count, size, key), torch.tensor(key)
    original = pixels.clone()
    selected = A.augment(pixels, key, "strong", True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        masked = A.augment(pixels, key, "strong", True)
    assert masked.dtype == torch.uint8
    assert masked.equal(selected)
    assert pixels.equal(original)
    assert A.augment(pixels[:1], key, "strong", True).equal(selected[:1])
    assert A.augment(pixels.to(memory_format=torch.channels_last), key, "strong", True).equal(selected)


def test_device_path_never_touches_the_host():
    devices = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func is not torch.ops.aten.lift_fresh.default  # torch.tensor(...)
            devices.update(x.device.type for x in args if isinstance(x, torch.Tensor) and x.ndim)
            return func(*args, **(kwargs or {}))

    with FakeTensorMode():  # which refuses host reads and shapes that depend on data
        pixels = torch.empty(5, 3, 16, 16, dtype=torch.uint8, device="meta")
        key = torch.empty((), dtype=torch.int64, device="meta")
        with Watch():
            for kind in ("mild", "strong"):
                assert A.augment(pixels, key, kind, True).shape == pixels.shape
    assert devices == {"meta"}


def test_traces_as_one_graph():
    pixels = images(30, 12)
    traced = torch.compile(A.augment, fullgraph=True, backend="eager")
    assert traced(pixels, KEY, "strong", True).equal(A.augment(pixels, KEY, "strong", True))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_gives_the_cpu_bytes():
    pixels = images(64, 48)
    compiled = torch.compile(A.augment, fullgraph=True, dynamic=False, mode="reduce-overhead")
    for key in torch.arange(4):  # warm-up, capture, replays
        out = compiled(pixels.cuda(), key.cuda(), "strong", True).cpu()
        assert out.equal(A.augment(pixels, key, "strong", True))
