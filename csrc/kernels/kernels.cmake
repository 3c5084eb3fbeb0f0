# The object library `mixprec_kernels`: one file for each backend, with its own instruction set.
add_library(mixprec_kernels OBJECT)
target_compile_options(mixprec_kernels PRIVATE -O2 -fno-exceptions -fno-math-errno)

# Sets `result` to why the instructions do not build with the flags, or to nothing if they do. A
# compiler can accept a flag whose instructions its assembler lacks, as GCC does on RHEL 9.
function(mixprec_probe result name flags instructions)
  set(folder ${PROJECT_BINARY_DIR}/probes)
  list(JOIN instructions "\\n\\t" text)
  file(WRITE ${folder}/${name}.cpp "void probe() { asm(\"${text}\"); }\n")
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  # With link-time optimisation nothing would be assembled.
  try_compile(mixprec_probe_passed ${folder} ${folder}/${name}.cpp
    COMPILE_DEFINITIONS ${flags} -fno-lto OUTPUT_VARIABLE output)
  set(problem "")
  if(NOT mixprec_probe_passed)
    set(problem "the compiler or the assembler refused its instructions")
    if(output MATCHES "[Ee]rror: ([^\r\n]+)")
      string(REGEX REPLACE "[^-A-Za-z0-9 _+=.,:'`{}%]" "" said "${CMAKE_MATCH_1}")
      string(APPEND problem ": ${said}")
    endif()
  endif()
  set(${result} "${problem}" PARENT_SCOPE)
endfunction()

# A backend is left out if the instructions after USES do not build. backends/built_in.cpp reads
# `backend_list`.
function(mixprec_add_backend source)
  cmake_parse_arguments(PARSE_ARGV 1 backend "" "" "FLAGS;USES")
  cmake_path(GET source STEM name)
  set(problem "")
  if(backend_USES)
    mixprec_probe(problem ${name} "${backend_FLAGS}" "${backend_USES}")
  endif()
  if(problem)
    message(WARNING "mixprec leaves out the backend ${name}, since ${problem}. "
      "A newer compiler and binutils would build it.")
    set(backend_list "${backend_list}MP_LEFT_OUT(${name}, \"${problem}\")\n" PARENT_SCOPE)
    return()
  endif()
  set(backend_list "${backend_list}MP_BUILT(${name})\n" PARENT_SCOPE)
  set(path ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${source})
  target_sources(mixprec_kernels PRIVATE ${path})
  set_source_files_properties(${path} PROPERTIES COMPILE_OPTIONS "${backend_FLAGS}")
endfunction()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC would put off the additions of an unrolled loop, and spill their operands meanwhile.
  set(portable -fno-tree-ter)
endif()
mixprec_add_backend(portable/portable.cpp FLAGS ${portable})

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC 12 warns about the undefined vectors in its own AVX-512 headers.
    list(APPEND avx512 -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  set(ymm "%ymm0, %ymm1, %ymm2")
  set(zmm "%zmm0, %zmm1, %zmm2")
  set(tmm "%tmm0, %tmm1, %tmm2")
  mixprec_add_backend(avx2/avx2.cpp FLAGS ${avx2}
    USES "vpmaddubsw ${ymm}" "vfmadd231ps ${ymm}" "vcvtph2ps %xmm0, %ymm1")
  mixprec_add_backend(avx2/avx_vnni.cpp FLAGS ${avx2} -mavxvnni
    USES "{vex} vpdpbusd ${ymm}" "{vex} vpdpwssd ${ymm}")
  mixprec_add_backend(avx512/avx512.cpp FLAGS ${avx512}
    USES "vpmaddubsw ${zmm}" "vfmadd231ps ${zmm}")
  mixprec_add_backend(avx512/avx512_vnni.cpp FLAGS ${avx512} -mavx512vnni
    USES "vpdpbusd ${zmm}" "vpdpwssd ${zmm}")
  mixprec_add_backend(avx512/avx512_bf16.cpp FLAGS ${avx512} -mavx512vnni -mavx512bf16
    USES "vdpbf16ps ${zmm}" "vcvtneps2bf16 %zmm0, %ymm1")
  mixprec_add_backend(amx/amx.cpp FLAGS ${avx512} -mavx512vnni -mavx512bf16
    -mamx-tile -mamx-bf16 -mamx-int8
    USES "ldtilecfg (%rax)" "tileloadd (%rax,%rcx,1), %tmm0" "tdpbf16ps ${tmm}" "tdpbsud ${tmm}"
    "vpdpbusd ${zmm}" "vcvtneps2bf16 %zmm0, %ymm1")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # Scheduling before register allocation hoists loads until the sums spill.
    target_compile_options(mixprec_kernels PRIVATE -fno-schedule-insns)
  endif()
  if(NOT armv8_2)
    set(armv8_2 -march=armv8.2-a)
  endif()
  mixprec_add_backend(neon/neon.cpp USES "fmla v0.4s, v1.4s, v2.4s")
  mixprec_add_backend(neon/neon_dotprod.cpp FLAGS ${armv8_2}+dotprod
    USES "sdot v0.4s, v1.16b, v2.16b")
  mixprec_add_backend(neon/neon_i8mm.cpp FLAGS ${armv8_2}+i8mm
    USES "smmla v0.4s, v1.16b, v2.16b")
  mixprec_add_backend(neon/neon_bf16.cpp FLAGS ${armv8_2}+bf16
    USES "bfmmla v0.4s, v1.8h, v2.8h")
endif()

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/backend_list.inc
  CONTENT "${backend_list}" @ONLY)
