// All that depends on the operating system. os/ has a file for each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "base/cpu.h"

namespace mp::os {

// Throws std::bad_alloc. Only `release` frees the memory.
void* allocate(size_t bytes, size_t alignment);
void release(void* memory);

int64_t page_bytes();
// Makes any access to the page fault, or undoes that. Returns whether it could.
bool set_guard_page(void* page, bool guards);
// Asks for huge pages under a buffer that is about to be filled. Fresh memory otherwise faults
// once every 4 KB, which costs more than a narrow layer's arithmetic.
void prefer_huge_pages(void* buffer, int64_t bytes);

// Whether this process is a fork of the one that loaded mixprec.
bool is_forked();

// The library stays loaded. Throws std::invalid_argument with the reason, which leaves out the
// path.
void* open_library(const std::string& path);
// These three return null for a name that is missing.
void* find_symbol(void* library, const char* name);
// In the loaded torch, or where its own calls of that name go.
void* find_in_torch(const char* name);
// In the system's OpenMP runtime, which this loads.
void* find_in_system_openmp(const char* name);

// The L2 cache of a core, or on Arm its share of one. 0 if that is unknown.
int64_t l2_bytes();
// For x86. The grant covers every thread. Returns why it was refused, or nothing.
std::string request_amx_permission();
// For Arm, where only the system can list the features.
void describe_arm(Cpu& cpu);

}  // namespace mp::os
