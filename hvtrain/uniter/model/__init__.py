"""The network, under the state-dict names of the original."""
