"""`instant`: the fast recipe's labelling on frozen features, under a linear head. No backbone is trained."""

from dataclasses import replace

from vpet_fast.recipes.fast import SMALL

# With the linear probe as its PEFT method, each teacher of the fast recipe is a logistic regression, and its
# student is the head. All of that reads cached features, so new labels cost no pass through a backbone.
INSTANT = replace(SMALL, preset="instant", peft=("linear",))
