"""The benchmark's peer must do the same work as the engine."""

import pytest

from bench import plain
from stacks import PIXELS, network, normalised
from vpet_fast.tuners import TUNERS


@pytest.mark.parametrize("name", TUNERS)
def test_the_peer_trains_as_many_parameters(tiny_dino, name):
    net, tuner = network(tiny_dino), TUNERS[name]
    ours = tuner.init(net.backbone, 4, None) | tuner.init_head(net.arch.width, 3, None)
    peer = plain.tuned(tiny_dino, net.backbone, name, 4, 3)
    peer(normalised(PIXELS, net.arch)).sum().backward()
    assert sum(p.numel() for p in peer.parameters() if p.grad is not None) == sum(
        p.numel() for p in ours.values()
    )
