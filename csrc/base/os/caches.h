// Cache sizes as Linux lists them. glibc's sysconf knows none on Arm.
#pragma once

#include <cstdint>
#include <string>

namespace mp::os {

// One CPU's share of its L2 cache, or 0 if that is not listed. `folder` holds index0, index1, ...
int64_t listed_l2_bytes(const std::string& folder = "/sys/devices/system/cpu/cpu0/cache");

}  // namespace mp::os
