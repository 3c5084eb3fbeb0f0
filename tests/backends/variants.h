// What the files of the variants library share.
#pragma once

#include <string>

#include "mixprec/kernels.h"

// The fault that this copy of the library has, or "none".
extern std::string fault;

void add_int8_entries(mp_backend& table);
void add_int4_entries(mp_backend& table);
void add_fused_entries(mp_backend& table);
void add_indirect_entries(mp_backend& table);
void add_legacy_int8_entries(mp_backend& table);
