cmake_minimum_required(VERSION 3.20)
project(mixprec LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# No contraction: a multiply and an add fuse only where a kernel says so.
add_compile_options(-Wall -Wextra -ffp-contract=off)
include_directories(csrc csrc/include)

include(third_party/openmp.cmake)
include(csrc/kernels/kernels.cmake)

file(GLOB core_sources CONFIGURE_DEPENDS
  csrc/conv/*.cpp csrc/formats/*.cpp csrc/gemm/*.cpp csrc/int8/*.cpp csrc/layers/*.cpp
  csrc/optim/*.cpp csrc/runtime/*.cpp csrc/scaling/*.cpp csrc/verify/*.cpp)
add_library(mixprec_core STATIC ${core_sources} $<TARGET_OBJECTS:mixprec_kernels>)
target_link_libraries(mixprec_core PUBLIC OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

option(MIXPREC_ISA_TESTS "Build the programs of tests/isa in place of the extension" OFF)
if(MIXPREC_ISA_TESTS)
  add_subdirectory(tests/isa)
  return()
endif()

include(third_party/pybind11.cmake)
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
# NO_EXTRAS leaves out link-time optimisation, which could mix code of different backends.
pybind11_add_module(_C NO_EXTRAS ${binding_sources})
target_compile_options(_C PRIVATE -O2)
target_link_libraries(_C PRIVATE mixprec_core)
install(TARGETS _C LIBRARY DESTINATION mixprec)
install(DIRECTORY csrc/include DESTINATION mixprec)
