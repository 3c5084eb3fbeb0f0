# The kernels and drivers under AddressSanitizer and UndefinedBehaviorSanitizer. Needs Clang.

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(check_native ${sources})
set_target_properties(check_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# There is no torch to bring a runtime, and the core names none of its symbols.
find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(check_native PRIVATE mixprec_core OpenMP::OpenMP_CXX)
target_link_options(check_native PRIVATE LINKER:--no-as-needed)

# References need no sanitizer: the buffers that they allocate are watched all the same.
target_compile_options(check_native PRIVATE -O1)
set(references ${CMAKE_CURRENT_BINARY_DIR}/references.txt)
file(CONFIGURE OUTPUT ${references} CONTENT "src:*/csrc/backends/verify/*\nsrc:*/unity_*backends_verify_*\n")

set(sanitizers -fsanitize=address,undefined)
target_link_options(check_native PRIVATE ${sanitizers})
foreach(target mixprec_kernels mixprec_core)
  target_compile_definitions(${target} PRIVATE MP_SANITIZED)
  # Traps in place of messages, and checks as calls, take a fraction of the time to compile.
  target_compile_options(${target} PRIVATE ${sanitizers} -fsanitize-ignorelist=${references}
    -fno-sanitize=vptr,function -fsanitize-address-outline-instrumentation
    -gline-tables-only)
endforeach()
target_compile_options(mixprec_core PRIVATE -O1)
# Optimised or inlined, a backend with these checks takes a minute to compile. Stack frames get no
# red zones, which every small vector function would have to lay out on each call.
target_compile_options(mixprec_kernels PRIVATE -O0 -Dalways_inline= "SHELL:-mllvm -asan-stack=0")
