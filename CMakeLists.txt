# Builds the fused operators. Without a compiler the package installs with its portable graphs.
cmake_minimum_required(VERSION 3.24)
project(ort_optim LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(WARNING "Neither GCC nor Clang was found: installing without the fused kernels")
  return()
endif()

include(ort_optim/kernels/kernels.cmake)
set(SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/ort_optim/kernels/src)
set(CMAKE_SHARED_MODULE_PREFIX lib)

set(KIND MODULE)
if(APPLE)
  set(KIND SHARED)  # Zig, which builds the wheels, cannot link a module for macOS.
  set(CMAKE_INSTALL_NAME_DIR @rpath)
  set(CMAKE_BUILD_WITH_INSTALL_NAME_DIR ON)  # To change it later would break the signature.
endif()
add_library(ort_optim_cpu ${KIND} ${SOURCES}/library.cpp ${SOURCES}/cpu/rows.cpp)
add_cpu_kernels(ort_optim_cpu)
# See `stay_loaded` in library.cpp.
target_link_options(ort_optim_cpu PRIVATE $<$<PLATFORM_ID:Linux>:-Wl,-z,nodelete>)
install(TARGETS ort_optim_cpu DESTINATION ort_optim/kernels)

# A library of its own, so that the CPU one never needs CUDA to load.
if("$ENV{ORT_OPTIM_CUDA}" STREQUAL "0")
  return()
endif()
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  find_program(NVCC nvcc)
  if(NVCC)
    message(WARNING "${NVCC} cannot compile a test program: installing without the CUDA kernels")
  endif()
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # sm_80 code also runs on sm_86 and sm_89; cards after sm_90 compile its PTX.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE BANNER)
  if(BANNER MATCHES "release ([0-9]+\\.[0-9]+)" AND CMAKE_MATCH_1 VERSION_LESS 11.8)
    message(WARNING
      "nvcc ${CMAKE_MATCH_1} is older than 11.8: installing without the CUDA kernels")
    return()
  endif()
endif()
enable_language(CUDA)
find_package(Threads REQUIRED)
add_library(ort_optim_cuda MODULE ${SOURCES}/library.cpp)
add_kernel_source(ort_optim_cuda cuda CUDA cuda/backend.cu -I${SOURCES}/cuda/toolkit)
# CMake adds these by itself only for a source that it compiles, and not for a cached object.
set_target_properties(ort_optim_cuda PROPERTIES LINKER_LANGUAGE CUDA)
target_link_libraries(ort_optim_cuda PRIVATE cudart_static rt Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS ort_optim_cuda DESTINATION ort_optim/kernels)
