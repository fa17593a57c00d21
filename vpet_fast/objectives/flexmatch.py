"""FlexMatch (Zhang et al. 2021): a lower threshold for the classes that lag."""

import torch
from torch import Tensor

from vpet_fast.objectives.base import Consistency, Sizes, Step, Tensors, count
from vpet_fast.objectives.fixmatch import THRESHOLD


class FlexMatch(Consistency):
    """Each class's threshold rises with its count of confident images."""

    def init_state(self, sizes: Sizes) -> Tensors:
        # Each image's last confident label, with class C for "none yet", and the size of each class.
        counts = torch.zeros(sizes.classes + 1)
        # Thresholds stay low until this many images have a label.
        counts[-1] = min(sizes.pool, sizes.memory or sizes.pool)
        return {"labels": torch.full((sizes.pool,), sizes.classes), "counts": counts}

    def weight(self, probabilities: Tensor, step: Step) -> Tensor:
        confidence, label = probabilities.max(-1)
        memory, counts, rows = step.state["labels"], step.state["counts"], step.views["weak"].rows
        progress = (counts / counts.amax(1, keepdim=True)).gather(1, label)
        keep = confidence >= THRESHOLD * progress / (2 - progress)

        # The counts follow the batch's changes, so a step costs nothing per pool image. A batch that spans
        # two epochs may hold an image twice: both copies take the last confident label, and one is counted.
        same = rows[:, :, None] == rows[:, None, :]  # [T, B, B]
        order = torch.arange(rows.shape[1], device=rows.device)
        source = torch.where(same & (confidence >= THRESHOLD)[:, None], order, -1).amax(-1)
        old = memory.gather(1, rows)
        new = torch.where(source >= 0, label.gather(1, source.clamp(min=0)), old)
        counted = source == order
        counts += count(new, counted, counts.shape[1]) - count(old, counted, counts.shape[1])
        memory.scatter_(1, rows, new)
        return keep
