# Read by CMake when Horovod is built for the stand-in.

# By default Horovod carries a copy of the real runtime, which nothing could stand in for.
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)

# The build's speed matters here, and Horovod's does not.
set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O0 -DNDEBUG" CACHE STRING "")
