# Read by CMake when Horovod is built for the stand-in.

# By default Horovod carries a copy of the real runtime, which nothing could stand in for.
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)

# The build's speed matters here, and Horovod's does not.
set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O0 -DNDEBUG" CACHE STRING "")

# As one source file, the extension reads PyTorch's headers only once.
function(join_the_sources)
  if(TARGET pytorch)
    set_target_properties(pytorch PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endfunction()
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL join_the_sources)
