// Makes a plug-in of one backend's source, which is built with its table renamed to this one.
#include <string>

#include "mixprec/kernels.h"

extern "C" const mp_backend mp_emulated_table;

extern "C" __attribute__((visibility("default"))) const mp_backend* mp_plugin_backend() {
  static const std::string name = std::string(mp_emulated_table.name) + "_emulated";
  static const mp_backend table = [] {
    mp_backend renamed = mp_emulated_table;
    renamed.name = name.c_str();
    return renamed;
  }();
  return &table;
}
