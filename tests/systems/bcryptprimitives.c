/* Wine 8 lacks this DLL, from which Rust's extensions take their random bytes. */
#include <stddef.h>

#include "mixprec/kernels.h"

unsigned char SystemFunction036(void* bytes, unsigned count); /* RtlGenRandom */

MP_EXPORT int ProcessPrng(void* bytes, size_t count) {
  return SystemFunction036(bytes, (unsigned)count);
}
