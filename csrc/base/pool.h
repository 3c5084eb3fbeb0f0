// torch's own pool of threads. No OpenMP runtime is linked, since its name differs between builds
// of torch, and any other would start a second pool.
#pragma once

namespace mp {

// The function through which the pool is reached. Throws std::runtime_error if there is none.
const char* pool_entry();

// Calls body(data) once on each of up to `threads` threads, one of which is the caller.
void run_on_pool(void (*body)(void*), void* data, int threads);

}  // namespace mp
