# Test programs and plug-ins that run kernels on machines without their instructions.

add_executable(check_backends check_backends.cpp)
target_link_libraries(check_backends PRIVATE mixprec_core -static)

file(GENERATE OUTPUT kernel_objects.txt CONTENT "$<JOIN:$<TARGET_OBJECTS:mixprec_kernels>,\n>")
file(GENERATE OUTPUT core_objects.txt CONTENT "$<JOIN:$<TARGET_OBJECTS:mixprec_core>,\n>")

if(CMAKE_CROSSCOMPILING)
  return()
endif()

target_sources(check_backends PRIVATE bochs/signed_tiles.cpp)
target_link_options(check_backends PRIVATE LINKER:--wrap=mp_backend_amx)

add_executable(check_plugin check_plugin.cpp)
target_link_libraries(check_plugin PRIVATE mixprec_core ${CMAKE_DL_LIBS})

add_executable(check_tiles check_tiles.cpp $<TARGET_OBJECTS:mixprec_kernels>)
target_link_libraries(check_tiles PRIVATE -static)

add_subdirectory(${PROJECT_SOURCE_DIR}/bench/stubbed_amx bench)
target_link_libraries(stubbed_amx PRIVATE -static)

set(firmware ${CMAKE_CURRENT_SOURCE_DIR}/bochs/firmware.s)
add_custom_command(OUTPUT firmware.rom DEPENDS ${firmware}
  COMMAND as ${firmware} -o firmware.o
  COMMAND ${CMAKE_LINKER} -Ttext=0 -e 0 --oformat=binary firmware.o -o firmware.rom)
add_custom_target(firmware ALL DEPENDS firmware.rom)

include(${PROJECT_SOURCE_DIR}/third_party/simde.cmake)
add_library(emulation INTERFACE)
target_include_directories(emulation SYSTEM INTERFACE ${SIMDE_INCLUDE_DIR})
target_compile_definitions(emulation INTERFACE MP_EMULATED)
target_compile_options(emulation INTERFACE -O2 -mavx2 -mfma -mf16c -fno-strict-aliasing
  -Wno-psabi -Wno-ignored-attributes -include ${CMAKE_CURRENT_SOURCE_DIR}/emulated/intrinsics.h)

add_library(plugin_entry OBJECT emulated/plugin.cpp)

# Builds `source`, which defines the table of `backend`, as `folder`/`name`.so.
function(add_emulated_plugin folder name backend source)
  add_library(${name} MODULE ${source})
  target_compile_definitions(${name} PRIVATE mp_backend_${backend}=mp_emulated_table)
  target_link_libraries(${name} PRIVATE emulation plugin_entry)
  set_target_properties(${name} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${folder})
endfunction()

set(kernels ${PROJECT_SOURCE_DIR}/csrc/kernels)
foreach(source avx512/avx512 avx512/avx512_vnni avx512/avx512_bf16 avx2/avx_vnni amx/amx)
  cmake_path(GET source FILENAME backend)
  add_emulated_plugin(plugins ${backend}_emulated ${backend} ${kernels}/${source}.cpp)
endforeach()

add_executable(check_tiles_emulated check_tiles.cpp ${kernels}/amx/amx.cpp)
target_link_libraries(check_tiles_emulated PRIVATE emulation)

# The AMX kernel with one mistake put into one of its files, which the checks must catch.
function(add_broken_amx name file right wrong)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernels}/amx/${file})
  file(READ ${kernels}/amx/${file} original)
  string(REPLACE "${right}" "${wrong}" broken "${original}")
  if(broken STREQUAL original)
    message(FATAL_ERROR "${file} no longer contains '${right}'")
  endif()
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/mistakes/${name})
  file(CONFIGURE OUTPUT ${folder}/kernels/amx/${file} CONTENT "${broken}" @ONLY)
  set(source ${kernels}/amx/amx.cpp)
  if(file STREQUAL amx.cpp)
    set(source ${folder}/kernels/amx/amx.cpp)
  endif()
  add_emulated_plugin(broken/${name} ${name} amx ${source})
  target_include_directories(${name} BEFORE PRIVATE ${folder})
endfunction()

add_broken_amx(wrong_operand block.h "kBottomRight, kBottom, kRight>" "kBottomRight, kTop, kRight>")
add_broken_amx(unconfigured amx.cpp "load_tile_config(&kFullTiles)" "release_tiles()")
add_broken_amx(overrun block.h "left > 0" "left >= 0")
