cmake_minimum_required(VERSION 3.24)
project(pda_fast LANGUAGES CXX)

option(PDA_FAST_WERROR "Treat warnings as errors" OFF)
option(PDA_FAST_OPENMP "Share torch's OpenMP threads, where the platform allows" ON)
option(PDA_FAST_CUDA "Build the CUDA kernels if nvcc is found" ON)

if(MSVC)
  message(FATAL_ERROR "pda_fast's kernels need GCC or Clang. On Windows, install it under WSL.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)

include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${PDA_FAST_WERROR})

# No link-time optimisation: it could inline one instruction set's code into another's.
pybind11_add_module(_cpu NO_EXTRAS csrc/cpu/module.cpp csrc/cpu/driver.cpp)
pybind11_add_module(_replay NO_EXTRAS csrc/replay/module.cpp)
target_link_libraries(_replay PRIVATE ${CMAKE_DL_LIBS})

function(add_instruction_set name)
  add_library(kernels_${name} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE PDA_ISA=${name})
  target_compile_options(kernels_${name} PRIVATE -fopenmp-simd -ffp-contract=fast -fno-math-errno
                                                 -fno-trapping-math -fno-strict-aliasing ${ARGN})
  target_link_libraries(_cpu PRIVATE kernels_${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2)
  add_instruction_set(avx2 ${avx2_flags})
  add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  target_compile_definitions(_cpu PRIVATE PDA_X86)
endif()

# On macOS torch carries its own libomp, and a second copy aborts the process.
find_package(Threads REQUIRED)
target_link_libraries(_cpu PRIVATE Threads::Threads)
if(PDA_FAST_OPENMP AND NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
  endif()
endif()

if(PDA_FAST_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(PDA_FAST_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # Newer GPUs compile the PTX of sm_90.
  endif()
  set(CMAKE_CUDA_STANDARD 17)
  enable_language(CUDA)
  pybind11_add_module(_cuda NO_EXTRAS csrc/cuda/module.cpp csrc/cuda/kernels.cu)
  target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>")
else()
  message(NOTICE "pda_fast: building without the CUDA C++ kernels, which need nvcc. Triton will serve on GPUs.")
endif()
