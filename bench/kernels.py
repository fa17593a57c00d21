"""Each fused operation beside its compiled reference, on the work that a sweep gives it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vpet_kernels import checks

_TRAINING = checks.REALISTIC._replace(trials=12)  # deep enough for the GPU, not the host, to set the pace
_VALIDATION = checks.REALISTIC._replace(trials=24, rows=17_401)  # SUN397


class Contenders(NamedTuple):
    """An operation and its compiled reference, ready to call."""

    ours: Callable[[], object]
    peer: Callable[[], object]  # compiles on its first call
    bytes: int  # the least that any implementation must read and write


def contenders(name: str, device: torch.device, dtype: torch.dtype, width: int) -> Contenders:
    """Forward and, where there is one, backward pass of an operation in `checks.OPS`; one trial on a CPU.

    Of these, `lora` includes its frozen product and `expected_mi` is arithmetic: memory bounds neither.
    """
    size = (_TRAINING if name in checks.TRAINING_OPS else _VALIDATION)._replace(width=width)
    arguments = checks.example(
        name, device, dtype, size if device.type == "cuda" else size._replace(trials=1)
    )
    op, reference = checks.implementations(name)

    with torch.no_grad():
        out = op(**arguments)
    moved = [x for x in arguments.values() if isinstance(x, Tensor)]
    moved += out if isinstance(out, tuple) else [out]
    upstream = None
    if name in checks.TRAINING_OPS:
        # Backward reads the upstream gradient and each input again, and writes the input's gradient.
        # That of `base` is the upstream gradient itself.
        upstream = torch.randn_like(out)
        moved += [upstream, *2 * [x for key, x in checks.differentiable(arguments).items() if key != "base"]]

    run = partial(checks.evaluate, arguments=arguments, upstream=upstream)
    peer = torch.compile(reference, dynamic=False)
    return Contenders(partial(run, op), partial(run, peer), sum(x.nbytes for x in moved))
