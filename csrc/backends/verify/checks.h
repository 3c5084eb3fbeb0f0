// One check for each entry of a table: check_convert, check_transpose and so on.
#pragma once

#include "backends/entries.h"
#include "backends/verify/trial.h"

namespace mp {

#define MP_DECLARE_CHECK(name) void check_##name(Trial& trial, const mp_backend& table);
MP_ENTRIES(MP_DECLARE_CHECK)
#undef MP_DECLARE_CHECK

}  // namespace mp
