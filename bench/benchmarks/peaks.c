/* Loops that do nothing but multiply and add in registers, at the width that VECTOR names. Each
 * round is 12 independent steps, or 12 sequences where a step takes several instructions. */
#ifndef VECTOR
#define VECTOR "ymm"
#define VNNI_PREFIX "%{vex%} "
#endif

#define TWELVE(step) ".irp n,0,1,2,3,4,5,6,7,8,9,10,11\n" step "\n.endr\n"
#define R(n) "%%" VECTOR #n
#define SUM "%%" VECTOR "\\n"

#define LOOP(name, step)                                                                      \
  void name(long rounds) {                                                                    \
    __asm__ volatile("vzeroall\n1:\n" TWELVE(step) "dec %0\njnz 1b\nvzeroupper"               \
                     : "+r"(rounds)                                                           \
                     :                                                                        \
                     : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7",  \
                       "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15"); \
  }

// clang-format off
#define OPERANDS R(14) "," R(15) ","
#define ADD "\nvpaddd " R(12) "," SUM "," SUM

LOOP(fma_loop, "vfmadd231ps " OPERANDS SUM)
LOOP(int16_loop, "vpmaddwd " OPERANDS R(12) ADD)
LOOP(int8_loop, "vpmaddubsw " OPERANDS R(12) "\nvpmaddwd " R(13) "," R(12) "," R(12) ADD)
LOOP(int16_vnni_loop, VNNI_PREFIX "vpdpwssd " OPERANDS SUM)
LOOP(int8_vnni_loop, VNNI_PREFIX "vpdpbusd " OPERANDS SUM)
LOOP(bf16_loop, "vdpbf16ps " OPERANDS SUM)
// clang-format on
