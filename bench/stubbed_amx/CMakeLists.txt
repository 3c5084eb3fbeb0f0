# The linker takes the table of this copy of the backend, and so leaves the library's own out.
set(backend ${PROJECT_SOURCE_DIR}/csrc/kernels/amx/amx.cpp)
get_source_file_property(flags ${backend} DIRECTORY ${PROJECT_SOURCE_DIR} COMPILE_OPTIONS)
get_target_property(options mixprec_kernels COMPILE_OPTIONS)
set_source_files_properties(${backend} PROPERTIES
  COMPILE_OPTIONS "${options};${flags}" COMPILE_DEFINITIONS MP_STUBBED_TILES)

add_executable(stubbed_amx stubbed_amx.cpp ${backend})
target_link_libraries(stubbed_amx PRIVATE mixprec_core)
