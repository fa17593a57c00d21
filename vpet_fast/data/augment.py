"""Weak, mild and strong augmentation of a batch, drawn per image, with PIL 12's arithmetic.

An operation is a look-up table, a blend or an affine gather, so a round is a few passes whatever was drawn.
What does not depend on the pixels is planned for all rounds at once, since a GPU pays for each operation.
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
    """The random choices for a batch."""

    flipped: Tensor  # [B] bool
    operations: Tensor  # [B, ROUNDS] int64
    magnitudes: Tensor  # [B, ROUNDS] float64 in [0, 1)
    cutout: Tensor  # [B, 3] float64 in [0, 1): side, centre x, centre y


class Round(NamedTuple):
    """One operation for each image, ready to apply. In the result of `plan`, a first axis counts rounds."""

    op: Tensor  # [B] int64
    factor: Tensor  # [B, 1, 1, 1] float32: the pixels' share of a blend
    rest: Tensor  # 1 - factor
    table: Tensor  # [B, 1, 256] float32: the look-up table, without the mean grey that contrast adds
    grey_share: Tensor  # [B, 1, 1] float32: that mean's weight
    # A warp's source (x, y) in fixed point is the sum of a term for the column and one for the row.
    by_column: Tensor  # [B, 2, 1, S] int32
    by_row: Tensor  # [B, 2, S, 1] int32
    looks_up: Tensor  # [B] bool, as are the rest
    contrasts: Tensor
    sharpens: Tensor
    warps: Tensor


def augment(pixels: Tensor, key: Tensor, kind: str, flip: bool) -> Tensor:
    """Returns a view of each image, and leaves `pixels` as it is.

    Args:
        pixels: uint8 [B, 3, S, S].
        key: a 0-d random key on the same device.
        kind: "none", "weak" (only the flip), "mild" (no operation that recolours) or "strong".
        flip: whether half of the images are mirrored.
    """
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
    for fields in zip(*plan(operations.T, draws.magnitudes.T, pixels.shape[3]), strict=True):
        out = operate(out, Round(*fields), recolours=kind == "strong")
    return _cut_out(out, draws.cutout)


def draw(key: Tensor, images: int) -> Draws:
    """Every random choice for a batch. An image's depend on the key and its place alone."""
    keys = noise.fold(key, torch.arange(images, device=key.device))
    u = noise.uniform(keys, 4 + 2 * ROUNDS).double()
    flipped, operations, magnitudes, cutout = u.split([1, ROUNDS, ROUNDS, 3], 1)
    return Draws(flipped[:, 0] < 0.5, (operations * len(OPERATIONS)).long(), magnitudes, cutout)


def plan(op: Tensor, magnitude: Tensor, size: int) -> Round:
    """Prepares [rounds, B] operations at their magnitudes, for images of side `size`."""
    # A blend's factor runs from 0.05 to 0.95. With 16 bits of it, float32 is exact.
    factor = ((round(0.05 * _ONE) + (round(0.9 * _ONE) * magnitude).round()).float() / _ONE)[..., None, None]
    rest, contrasts = 1 - factor, op == CONTRAST
    levels = torch.arange(256, device=op.device)
    which, m = op[..., None, None], magnitude[..., None, None]
    dropped = 4 - (4 * m).long()  # posterizing keeps 4 to 7 bits
    table = torch.where(which == POSTERIZE, levels >> dropped << dropped, levels * factor)
    table = torch.where(which == SOLARIZE, levels.where(levels < 256 * m, 255 - levels), table)
    return Round(
        op,
        factor[..., None],
        rest[..., None],
        table,
        rest * contrasts[..., None, None],
        *_affine(op, magnitude, size),
        looks_up=(op >= AUTO_CONTRAST) & (op <= SOLARIZE),
        contrasts=contrasts,
        sharpens=op == SHARPNESS,
        warps=op >= ROTATE,
    )


def operate(pixels: Tensor, step: Round, recolours: bool = True) -> Tensor:
    """Applies one round, and may overwrite `pixels`. Unless it `recolours`, it has none of RECOLOURING."""
    op, blend = step.op, (pixels, step.factor, step.rest)
    tables = _update(step.table.clone(), step.contrasts, _contrast, step.table, step.grey_share, pixels)
    tables = tables.to(torch.uint8).expand(-1, 3, -1)
    if recolours:
        tables = _update(tables.contiguous(), (op == AUTO_CONTRAST) | (op == EQUALIZE), _spread, pixels, op)
    out = _update(pixels, step.looks_up, _look_up, pixels, tables)
    if recolours:
        out = _update(out, op == COLOUR, lambda x, *shares: _blend(_grey(x), x, *shares), *blend)
    out = _update(out, step.sharpens, lambda x, *shares: _blend(_smooth(x), x, *shares), *blend)
    return _update(out, step.warps, _warp, pixels, step.by_column, step.by_row)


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


def _blend(plain: Tensor, pixels: Tensor, factor: Tensor, rest: Tensor) -> Tensor:
    return (pixels * factor).addcmul_(plain, rest).to(torch.uint8)


def _grey(pixels: Tensor) -> Tensor:
    """ITU-R 601 luma: [B, 1, S, S] int32."""
    r, g, b = pixels.int().split(1, 1)
    return ((19595 * r).add_(g, alpha=38470).add_(b, alpha=7471) + _ONE // 2) >> 16


def _smooth(pixels: Tensor) -> Tensor:
    """The 3 x 3 mean that counts the middle five times. The border stays."""
    x = pixels.short()
    across = x[..., :-2] + x[..., 1:-1] + x[..., 2:]
    total = across[:, :, :-2] + across[:, :, 1:-1] + across[:, :, 2:]
    total.add_(x[:, :, 1:-1, 1:-1], alpha=4)
    x[:, :, 1:-1, 1:-1] = (total / 13).round()  # a thirteenth is never near a half
    return x


def _look_up(pixels: Tensor, tables: Tensor) -> Tensor:
    return tables.gather(2, pixels.flatten(2).long()).view_as(pixels)


def _contrast(table: Tensor, grey_share: Tensor, pixels: Tensor) -> Tensor:
    """Completes a contrast table with the image's mean grey."""
    grey = _grey(pixels).flatten(2)
    mean = (grey.sum(2, keepdim=True) + grey.shape[2] // 2) // grey.shape[2]
    return table.addcmul(mean, grey_share)


def _spread(pixels: Tensor, op: Tensor) -> Tensor:
    """The tables that come from each channel's histogram. A channel too flat to give a divisor stays."""
    levels = torch.arange(256, device=pixels.device).expand(len(pixels), 3, 256)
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


def _affine(op: Tensor, magnitude: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Where each pixel's centre comes from. Rotation is about the centre, shear about the top left corner."""
    chosen = op[..., None] == torch.arange(ROTATE, len(OPERATIONS), device=op.device)
    signed = (2 * magnitude - 1)[..., None] * chosen
    angle = signed[..., 0] * math.radians(30)
    cos, sin = angle.cos(), angle.sin()
    shear_x, shear_y, move_x, move_y = (0.3 * signed[..., 1:]).unbind(-1)
    # Each of these is [..., 2], for the source's x and then its y.
    per_x, per_y = torch.stack([cos, shear_y + sin], -1), torch.stack([shear_x - sin, cos], -1)
    shift = torch.stack([move_x, move_y], -1) + ((1 - cos)[..., None] + torch.stack([sin, -sin], -1)) / 2
    terms = torch.stack([per_x, per_y, shift * size + (per_x + per_y) / 2])
    per_x, per_y, start = (terms * _ONE).round().int()[..., None, None]
    place = torch.arange(size, dtype=torch.int32, device=op.device)
    return per_x * place + start, per_y * place[:, None]


def _warp(pixels: Tensor, by_column: Tensor, by_row: Tensor) -> Tensor:
    """Takes the nearest source pixel, or black outside the image."""
    size = pixels.shape[3]
    source = (by_column + by_row).bitwise_right_shift_(16)  # [B, 2, S, S]
    clamped = source.clamp(0, size - 1)
    inside, index = clamped == source, torch.add(clamped[:, 0], clamped[:, 1], alpha=size)
    moved = pixels.flatten(2).gather(2, index.flatten(1).long()[:, None].expand(-1, 3, -1))
    return moved.view_as(pixels) * (inside[:, :1] & inside[:, 1:])


def _cut_out(pixels: Tensor, cutout: Tensor) -> Tensor:
    """Paints a square of up to half the side, centred anywhere in the image."""
    size = pixels.shape[3]
    place = torch.arange(size, device=pixels.device) + 0.5
    covered = (place - size * cutout[:, 1:, None]).abs() < size / 4 * cutout[:, :1, None]  # [B, 2, S]
    across, down = covered.to(torch.uint8).split(1, 1)
    square = across[:, :, None] * down[..., None]  # [B, 1, S, S]
    colour = torch.stack([pixels.new_full((1, 1), level) for level in CUTOUT_COLOUR])
    return pixels * (1 - square) + colour * square  # on a CPU, bytes multiply faster than `where` selects
