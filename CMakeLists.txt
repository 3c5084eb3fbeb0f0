cmake_minimum_required(VERSION 3.20)

# The kernels need GCC's extensions, which MSVC lacks, and MinGW's GCC misaligns spilled vectors.
if(CMAKE_HOST_WIN32 AND NOT MIXPREC_ZIG)
  if(SKBUILD_SOABI MATCHES "win32|arm64")
    message(FATAL_ERROR "On Windows, mixprec needs a Python for x86-64, not ${SKBUILD_SOABI}.")
  endif()
  set(MIXPREC_ZIG x86_64-windows-gnu)
endif()
if(MIXPREC_ZIG)
  include(third_party/zig.cmake)
endif()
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

include(csrc/kernels/kernels.cmake)

# Each folder is compiled as one file, since reading headers is most of the work. So private names
# must differ within a folder.
option(MIXPREC_UNITY "Compile each folder as one file" ON)
function(mixprec_add_folders target)
  foreach(folder ${ARGN})
    file(GLOB sources CONFIGURE_DEPENDS csrc/${folder}/*.cpp)
    target_sources(${target} PRIVATE ${sources})
    # Clang's analyzer looks into included files only under this name.
    string(REPLACE / _ group UnifiedSource_${folder})
    set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${MIXPREC_UNITY} UNITY_BUILD_MODE GROUP)
endfunction()

add_library(mixprec_core STATIC $<TARGET_OBJECTS:mixprec_kernels>)
mixprec_add_folders(mixprec_core base base/os backends backends/verify gemm ops ops/conv program)
target_include_directories(mixprec_core PRIVATE ${PROJECT_BINARY_DIR}/generated)
if(NOT WIN32)
  target_link_libraries(mixprec_core PUBLIC pthread ${CMAKE_DL_LIBS})
endif()

option(MIXPREC_ISA_TESTS "Build the programs of tests/isa in place of the extension" OFF)
if(MIXPREC_ISA_TESTS)
  add_subdirectory(tests/isa)
  return()
endif()

option(MIXPREC_STUBBED_AMX "Build the program of `python -m bench amx` in place of the extension" OFF)
if(MIXPREC_STUBBED_AMX)
  add_subdirectory(bench/stubbed_amx)
  return()
endif()

option(MIXPREC_SANITIZED_TESTS "Build the program of tests/native in place of the extension" OFF)
if(MIXPREC_SANITIZED_TESTS)
  add_subdirectory(tests/native)
  return()
endif()

include(third_party/pybind11.cmake)
# NO_EXTRAS leaves out link-time optimisation, which could mix code of different backends.
pybind11_add_module(_C NO_EXTRAS)
mixprec_add_folders(_C bindings)
target_compile_options(_C PRIVATE -O2)
target_link_libraries(_C PRIVATE mixprec_core)
install(TARGETS _C LIBRARY DESTINATION mixprec)
install(DIRECTORY csrc/include DESTINATION mixprec)
if(WIN32) # Zig links this runtime in.
  cmake_path(REPLACE_FILENAME zig lib/libc/mingw/COPYING OUTPUT_VARIABLE licence)
  install(FILES ${licence} DESTINATION mixprec RENAME mingw-w64.LICENSE)
endif()
