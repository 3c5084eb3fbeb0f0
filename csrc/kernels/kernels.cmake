# The object library `mixprec_kernels`: one file for each backend, with its own instruction set.
add_library(mixprec_kernels OBJECT)
target_compile_options(mixprec_kernels PRIVATE -O2 -fno-exceptions -fno-math-errno)

function(mixprec_add_backend source)
  set(path ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${source})
  target_sources(mixprec_kernels PRIVATE ${path})
  set_source_files_properties(${path} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC would put off the additions of an unrolled loop, and spill their operands meanwhile.
  set(portable -fno-tree-ter)
endif()
mixprec_add_backend(portable/portable.cpp ${portable})

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC 12 warns about the undefined vectors in its own AVX-512 headers.
    list(APPEND avx512 -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  mixprec_add_backend(avx2/avx2.cpp ${avx2})
  mixprec_add_backend(avx2/avx_vnni.cpp ${avx2} -mavxvnni)
  mixprec_add_backend(avx512/avx512.cpp ${avx512})
  mixprec_add_backend(avx512/avx512_vnni.cpp ${avx512} -mavx512vnni)
  mixprec_add_backend(avx512/avx512_bf16.cpp ${avx512} -mavx512bf16)
  mixprec_add_backend(amx/amx.cpp ${avx512} -mavx512vnni -mamx-tile -mamx-bf16 -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # Scheduling before register allocation hoists loads until the sums spill.
    target_compile_options(mixprec_kernels PRIVATE -fno-schedule-insns)
  endif()
  mixprec_add_backend(neon/neon.cpp)
  mixprec_add_backend(neon/neon_dotprod.cpp -march=armv8.2-a+dotprod)
  mixprec_add_backend(neon/neon_i8mm.cpp -march=armv8.2-a+i8mm)
  mixprec_add_backend(neon/neon_bf16.cpp -march=armv8.2-a+bf16)
endif()
