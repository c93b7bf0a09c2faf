# Finds CUDA and cuDNN's headers, and sets FUSE8_WITH_CUDA and FUSE8_WITH_CUDNN.

set(FUSE8_WITH_CUDA OFF)
set(FUSE8_WITH_CUDNN OFF)

if(FUSE8_CUDA AND NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(FUSE8_NVCC nvcc)
  if(FUSE8_NVCC)
    set(CMAKE_CUDA_COMPILER ${FUSE8_NVCC} CACHE FILEPATH "The CUDA compiler")
  endif()
endif()
if(NOT FUSE8_CUDA OR NOT (CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX}))
  message(STATUS "fuse8: building for the CPU alone")
  return()
endif()

# The cards that are present, or else sm_90.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
  list(FILTER cards EXCLUDE REGEX "^[0-7]\\.")
  if(failed OR NOT cards)
    set(cards 9.0)
  endif()
  list(REMOVE_DUPLICATES cards)
  list(TRANSFORM cards REPLACE "\\.([0-9])" "\\1-real")
  set(CMAKE_CUDA_ARCHITECTURES ${cards} CACHE STRING "The GPU architectures to compile for")
endif()

enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's CMake does not know nvcc's flag yet.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
find_package(CUDAToolkit 12.8 REQUIRED)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(FUSE8_WITH_CUDA ON)

if(FUSE8_CUDNN)
  # scripts/setup.sh puts the packages that it fetches under build/deps.
  set(fetched ${PROJECT_SOURCE_DIR}/build/deps)
  find_path(FUSE8_CUDNN_INCLUDE cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_path(FUSE8_CUDNN_FRONTEND_INCLUDE cudnn_frontend.h HINTS ${fetched}/cudnn-frontend/include)
  if(FUSE8_CUDNN_INCLUDE AND FUSE8_CUDNN_FRONTEND_INCLUDE)
    set(FUSE8_WITH_CUDNN ON)
  endif()
endif()
message(STATUS "fuse8: CUDA for ${CMAKE_CUDA_ARCHITECTURES}; cuDNN back end ${FUSE8_WITH_CUDNN}")
