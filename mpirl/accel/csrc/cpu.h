/* What depends on the kind of CPU at run time: its instruction sets and its floating-point modes. */
#include "kernels.h"

typedef struct {
    const char *name;
    Multiply *outer, *inner; /* as in Mlp */
} Path;

#if IS_X86
#include <xmmintrin.h>

static const Path PATHS[] = {
    {"avx2", multiply_avx2, multiply_avx2},
    {"avx512", multiply_avx512, multiply_avx512},
#if COMPILER_HAS_BF16
    {"avx512_bf16", multiply_avx512, multiply_avx512_bf16},
#endif
};

/* How many of PATHS this CPU can take. Each needs all that the one before needs. */
static size_t usable_paths(void) {
    if (!(CPU_HAS("avx2") && CPU_HAS("fma") && CPU_HAS("bmi"))) return 0;
    if (!(CPU_HAS("avx512f") && CPU_HAS("avx512bw") && CPU_HAS("avx512dq"))) return 1;
#if COMPILER_HAS_BF16
    if (CPU_HAS("avx512bf16")) return 3;
#endif
    return 2;
}

#define NO_DENORMALS 0x8040
static uint64_t get_modes(void) { return _mm_getcsr(); }
static void set_modes(uint64_t modes) { _mm_setcsr(modes); }

#else
static const Path PATHS[] = {{"neon", multiply_neon, multiply_neon}};
static size_t usable_paths(void) { return 1; } /* every 64-bit ARM has it */

#define NO_DENORMALS (1 << 24)
static uint64_t get_modes(void) {
    uint64_t modes;
    __asm__ volatile("mrs %0, fpcr" : "=r"(modes));
    return modes;
}
static void set_modes(uint64_t modes) { __asm__ volatile("msr fpcr, %0" : : "r"(modes) : "memory"); }
#endif

/* The moments of a dead unit decay into denormals, which are many times slower on some CPUs.
 * Returns the modes to set again afterwards. */
static uint64_t flush_denormals(void) {
    uint64_t before = get_modes();
    set_modes(before | NO_DENORMALS);
    return before;
}
