"""Weak, mild and strong augmentation of a batch, drawn per image, with PIL 12's arithmetic.

An operation is a look-up table, a blend or an affine gather, so a round is a few passes whatever was drawn.
All arithmetic on pixels is exact, in integers or in floats with bits to spare, so every device gives the same
bytes. Off the CPU nothing branches on data or touches the host: it compiles whole and fits in a CUDA graph.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vpet_fast.errors import VPetError
from vpet_kernels import noise
from vpet_kernels.dispatch import may_branch

(
    IDENTITY,
    AUTO_CONTRAST, EQUALIZE, BRIGHTNESS, CONTRAST, POSTERIZE, SOLARIZE,  # look-up tables
    COLOUR, SHARPNESS,  # blends
    ROTATE, SHEAR_X, SHEAR_Y, TRANSLATE_X, TRANSLATE_Y,  # affine gathers
) = OPERATIONS = range(14)  # fmt: skip
RECOLOURING = AUTO_CONTRAST, EQUALIZE, SOLARIZE, COLOUR  # left out of mild views: colour may be the class
ROUNDS = 3
CUTOUT_COLOUR = (125, 123, 114)
_ONE = 2**16  # in fixed point
_CHUNK = 2**20  # values that a CPU works on at once, so that their int64 indices stay in its cache


class Draws(NamedTuple):
    flipped: Tensor  # [B] bool
    operations: Tensor  # [B, ROUNDS] int64
    magnitudes: Tensor  # [B, ROUNDS] float64 in [0, 1)
    cutout: Tensor  # [B, 3] float64 in [0, 1): side, centre x, centre y


def augment(pixels: Tensor, key: Tensor, kind: str, flip: bool) -> Tensor:
    """[B, 3, S, S] uint8 -> the same, leaving `pixels` as it is. `key` is a 0-d key on the same device."""
    if kind not in ("none", "weak", "mild", "strong"):
        raise VPetError(f"unknown augmentation {kind!r}: choose none, weak, mild or strong")
    if kind == "none":
        return pixels
    draws = draw(key, len(pixels))
    out = pixels.clone(memory_format=torch.contiguous_format)
    if flip:
        out = _update(out, draws.flipped, lambda x: x.flip(3), pixels)
    if kind == "weak":
        return out
    operations = draws.operations
    for op in RECOLOURING if kind == "mild" else ():
        operations = operations.where(operations != op, IDENTITY)
    for i in range(ROUNDS):
        out = operate(out, operations[:, i], draws.magnitudes[:, i])
    return _cut_out(out, draws.cutout)


def draw(key: Tensor, images: int) -> Draws:
    """Every random choice for a batch. An image's depend on the key and its place alone."""
    keys = noise.fold(key, torch.arange(images, device=key.device))
    u = noise.uniform(keys, 4 + 2 * ROUNDS).double()
    flipped, operations, magnitudes, cutout = u.split([1, ROUNDS, ROUNDS, 3], 1)
    return Draws(flipped[:, 0] < 0.5, (operations * len(OPERATIONS)).long(), magnitudes, cutout)


def operate(pixels: Tensor, op: Tensor, magnitude: Tensor) -> Tensor:
    """One round: image i gets operation op[i] at magnitude[i]. May overwrite `pixels`."""
    out = _update(pixels, (op >= AUTO_CONTRAST) & (op <= SOLARIZE), _look_up, pixels, op, magnitude)
    out = _update(out, op == COLOUR, lambda x, m: _blend(_grey(x), x, m), pixels, magnitude)
    out = _update(out, op == SHARPNESS, lambda x, m: _blend(_smooth(x), x, m), pixels, magnitude)
    return _update(out, op >= ROTATE, _warp, pixels, op, magnitude)


def _update(target: Tensor, chosen: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`target` with its `chosen` rows replaced by those of function(*inputs). May overwrite `target`.

    An eager CPU computes those rows alone. Elsewhere shapes must be fixed: all are computed, and masked.
    """
    if not may_branch(target):
        return torch.where(_per_image(chosen, target), function(*inputs), target)
    if chosen.any():
        for rows in chosen.nonzero()[:, 0].split(1 + _CHUNK // target[0].numel()):
            result = function(*(x.index_select(0, rows) for x in inputs))
            target.numpy()[rows.numpy()] = result.numpy()  # whole rows; PyTorch would copy byte by byte
    return target


def _per_image(values: Tensor, like: Tensor) -> Tensor:
    """[B] -> [B, 1, ...] that broadcasts against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def _blend(plain: Tensor, pixels: Tensor, magnitude: Tensor) -> Tensor:
    """From `plain` towards `pixels` by a factor of 0.05 to 0.95. With 16 bits of it, float32 is exact."""
    fixed = round(0.05 * _ONE) + (round(0.9 * _ONE) * magnitude).round()
    factor = _per_image(fixed.float() / _ONE, pixels)
    return (pixels * factor + plain * (1 - factor)).to(torch.uint8)


def _grey(pixels: Tensor) -> Tensor:
    """ITU-R 601 luma: [B, 1, S, S] int32."""
    r, g, b = pixels.int().split(1, 1)
    return (19595 * r + 38470 * g + 7471 * b + _ONE // 2) >> 16


def _smooth(pixels: Tensor) -> Tensor:
    """The 3 x 3 mean that counts the middle five times. The border stays."""
    x = pixels.short()
    across = x[..., :-2] + x[..., 1:-1] + x[..., 2:]
    total = across[:, :, :-2] + across[:, :, 1:-1] + across[:, :, 2:] + 4 * x[:, :, 1:-1, 1:-1]
    x[:, :, 1:-1, 1:-1] = (total / 13).round()  # a thirteenth is never near a half
    return x


def _look_up(pixels: Tensor, op: Tensor, magnitude: Tensor) -> Tensor:
    levels = torch.arange(256, device=pixels.device).expand(len(pixels), 3, 256)
    m = _per_image(magnitude, levels)
    dropped = 4 - (4 * m).long()  # posterizing keeps 4 to 7 bits
    tables = levels.where(levels < 256 * m, 255 - levels)  # solarize
    tables = tables.where(_per_image(op != POSTERIZE, levels), levels >> dropped << dropped)
    tables = tables.to(torch.uint8)
    tables = _update(tables, op == BRIGHTNESS, lambda x, m: _blend(0 * x, x, m), levels, magnitude)
    tables = _update(tables, op == CONTRAST, _contrast, levels, pixels, magnitude)
    tables = _update(tables, (op == AUTO_CONTRAST) | (op == EQUALIZE), _spread, levels, pixels, op)
    return tables.gather(2, pixels.flatten(2).long()).view_as(pixels)


def _contrast(levels: Tensor, pixels: Tensor, magnitude: Tensor) -> Tensor:
    grey = _grey(pixels).flatten(2)
    mean = (grey.sum(2, keepdim=True) + grey.shape[2] // 2) // grey.shape[2]
    return _blend(mean, levels, magnitude)


def _spread(levels: Tensor, pixels: Tensor, op: Tensor) -> Tensor:
    """The tables that come from each channel's histogram. A channel too flat to give a divisor stays."""
    values = pixels.flatten(2).long()
    counts = torch.zeros_like(levels, dtype=torch.int32)
    counts = counts.scatter_add(2, values, counts.new_ones(()).expand_as(values))
    low = levels.where(counts > 0, 255).amin(2, keepdim=True)
    high = levels.where(counts > 0, 0).amax(2, keepdim=True)
    darker = counts.cumsum(2) - counts
    step = darker.gather(2, high) // 255  # all pixels but the brightest, in 255 equal parts
    equalize = _per_image(op == EQUALIZE, levels)
    numerator = torch.where(equalize, darker + step // 2, (levels - low) * 255)
    divisor = torch.where(equalize, step, high - low)
    return (numerator // divisor.clamp(min=1)).clamp(0, 255).where(divisor > 0, levels).to(torch.uint8)


def _warp(pixels: Tensor, op: Tensor, magnitude: Tensor) -> Tensor:
    """Nearest neighbour with black fill. Rotation is about the centre, shear about the top left corner."""
    size = pixels.shape[3]
    signed = 2 * magnitude - 1
    angle = signed * (op == ROTATE) * math.radians(30)
    cos, sin = angle.cos(), angle.sin()
    place = torch.arange(size, dtype=torch.int32, device=pixels.device)

    def amount(which: int) -> Tensor:
        return 0.3 * signed * (op == which)

    def source(per_x: Tensor, per_y: Tensor, shift: Tensor) -> Tensor:
        """One coordinate of the pixel that each pixel's centre comes from: [B, S, S]."""
        terms = per_x, per_y, shift * size + (per_x + per_y) / 2
        per_x, per_y, start = ((term * _ONE).round().int()[:, None, None] for term in terms)
        return ((per_x * place + start) + per_y * place[:, None]) >> 16

    x = source(cos, amount(SHEAR_X) - sin, amount(TRANSLATE_X) + (1 - cos + sin) / 2)
    y = source(amount(SHEAR_Y) + sin, cos, amount(TRANSLATE_Y) + (1 - cos - sin) / 2)
    wanted = y * size + x.clamp(0, size - 1)
    index = wanted.clamp(0, size * size - 1)
    inside = (index == wanted) & (x >= 0) & (x < size)
    moved = pixels.flatten(2).gather(2, index.flatten(1).long()[:, None].expand(-1, 3, -1))
    return moved.view_as(pixels) * inside[:, None]


def _cut_out(pixels: Tensor, cutout: Tensor) -> Tensor:
    """Paints a square of up to half the side, centred anywhere in the image."""
    size = pixels.shape[3]
    place = torch.arange(size, device=pixels.device) + 0.5
    covered = (place - size * cutout[:, 1:, None]).abs() < size / 4 * cutout[:, :1, None]  # [B, 2, S]
    across, down = covered.to(torch.uint8).split(1, 1)
    square = across[:, :, None] * down[..., None]  # [B, 1, S, S]
    colour = torch.stack([pixels.new_full((1, 1), level) for level in CUTOUT_COLOUR])
    return pixels * (1 - square) + colour * square  # on a CPU, bytes multiply faster than `where` selects
