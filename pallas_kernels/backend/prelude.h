// What every generated kernel starts with. NVRTC has CUDA's own functions built in.

template <int N>
struct alignas(4 * N) Words {
  unsigned word[N];
};

// An element of what is no operand in the card's memory: of the host's, or of scratch.
#define APART(type, ref, index, offset) (*(type*)(ref + index + offset))

// The card's own instructions. To run a kernel on a CPU, the tests define these in plain C++.
#ifdef __CUDACC_RTC__
#define KERNEL(threads, resident) extern "C" __global__ void __launch_bounds__(threads, resident)
#define INLINE static __device__ __forceinline__
#define SYNC __syncthreads()
#define FENCE __threadfence_system()
#define EXCHANGE(x, lanes) __shfl_xor_sync(~0u, x, lanes)
#define AT(type, ref, index, offset) (*(type*)(ref + index + offset))

INLINE unsigned dp4a(unsigned a, unsigned b, unsigned total) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(total) : "r"(a), "r"(b));
  return total;
}

INLINE unsigned prmt(unsigned low, unsigned high, unsigned picks) {
  unsigned bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(picks));
  return bytes;
}

INLINE float from_half(unsigned short half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

INLINE unsigned to_half(float x) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}

INLINE unsigned pair(unsigned short low, unsigned short high) {
  unsigned word;
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
  return word;
}

// Seeing how an index was made, the compiler would turn one IMAD.WIDE into a shift and two additions.
INLINE int opaque(unsigned index) {
  asm("" : "+r"(index));
  return index;
}

INLINE unsigned kept(unsigned x) {
  asm volatile("" : "+r"(x));
  return x;
}

#define MMA(name, shape, type)                                                                               \
  INLINE void name(float* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) { \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type                                              \
        ".f32 "                                                                                              \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                    \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                     \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                                             \
  }
MMA(mma_f16, "m16n8k16", "f16")
MMA(mma_tf32, "m16n8k8", "tf32")

// In int8, 32 or 16 deep. The sums start from registers of their own, so that a constant is not copied.
INLINE void mma_s8(unsigned* d, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1,
                   unsigned c0, unsigned c1, unsigned c2, unsigned c3) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "r"(c0), "r"(c1), "r"(c2), "r"(c3));
}

INLINE void mma_s8(unsigned* d, unsigned a0, unsigned a1, unsigned b, unsigned c0, unsigned c1, unsigned c2,
                   unsigned c3) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %8, %9, %10};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(a0), "r"(a1), "r"(b), "r"(c0), "r"(c1), "r"(c2), "r"(c3));
}
#endif

// As in XLA, a NaN wins. From sm_80 on, that is one instruction.
#if __CUDA_ARCH__ >= 800
#define EXTREME(name, which)                               \
  INLINE float name(float a, float b) {                    \
    asm(#which ".NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); \
    return a;                                              \
  }
#else
#define EXTREME(name, which)                                                   \
  INLINE float name(float a, float b) {                                        \
    return a != a || b != b ? __uint_as_float(0x7fffffff) : f##which##f(a, b); \
  }
#endif
EXTREME(maximum, max)
EXTREME(minimum, min)

// XLA's results where C++ has none. The tests fold away where the second operand is a constant or known to be
// small.
INLINE unsigned shift_left(unsigned x, unsigned bits) { return bits < 32 ? x << bits : 0; }
INLINE unsigned shift_right(int x, unsigned bits) { return x >> (bits < 32 ? bits : 31); }
INLINE unsigned quotient(int a, int b) { return b == 0 ? -1 : b == -1 ? -(unsigned)a : a / b; }
INLINE unsigned remainder_of(int a, int b) { return b == 0 ? a : b == -1 ? 0 : a % b; }
