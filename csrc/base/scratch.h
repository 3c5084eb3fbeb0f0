// Working memory that a thread keeps between calls. Block sizes bound it, so it levels off.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mp {

// Hands out this thread's memory like a stack: all that a frame took is released when it ends.
// Only the innermost frame may take.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Uninitialised and aligned to a cache line. Throws std::bad_alloc.
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(static_cast<size_t>(count) * sizeof(T)));
  }

  template <class T>
  T* take_zeroed(int64_t count) {
    T* memory = take<T>(count);
    __builtin_memset(memory, 0, static_cast<size_t>(count) * sizeof(T));
    return memory;
  }

 private:
  struct Arena;
  static Arena& thread_arena();
  void* take_bytes(size_t bytes);

  Arena& arena_;
  size_t used_before_, overflow_before_;
};

// All the scratch memory that the threads of this process hold.
int64_t scratch_bytes();

}  // namespace mp
