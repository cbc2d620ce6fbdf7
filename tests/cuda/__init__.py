"""A stand-in for NVIDIA's libraries, on which PyTorch's CUDA build runs with no card.

    cards.cpp      streams, events, memory and faults, and the search for races
    runtime.cpp    the CUDA runtime's calls, on those cards. Kernels do nothing.
    nccl.cpp       NCCL, over sockets
    operators.cpp  gives each CUDA operator the values of its CPU twin
    standin.py     starts it in each process, and is the tests' handle on it
    build.py       makes the environment .venv/cuda out of all these

docs/contributing.md says how to use it, and docs/status.md what it can and cannot show.
"""
