"""Divides the matrices of an unmodified model among a stage's tensor ranks.

The unit is a **region**, such as an attention or an MLP. It ends in a **row** layer, which is cut
along its input. Each rank keeps those slices of the region's other weights that its share of that
input depends on, and so computes one term of the row's output. The terms are summed in the forward
pass, and the gradients of the region's input in the backward pass. All else runs on every rank.

`planner.py` makes the `Plan` from one pass of a stand-in model: `graph.py` finds the regions,
`cuts.py` and `counts.py` what a rank needs, and `trial.py` checks that. `slices.py` then carries it
out, by the hooks of `hooks.py` and `vocabulary.py` and the one autograd function of `sums.py`.
"""
