// Finds the OpenMP runtime that torch uses. None is linked, since its name differs between builds
// of torch, and any other would start a second pool of threads.
#pragma once

namespace mp {

// GOMP_parallel, which is what GCC makes of `#pragma omp parallel`. The runtimes of LLVM and Intel
// export it too.
using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// Throws std::runtime_error if there is no runtime at all.
OpenMpParallel openmp_parallel();

}  // namespace mp
