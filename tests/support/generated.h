// CUDA's functions and the first half of `prelude.h` in plain C++, so that a generated kernel runs on a CPU.
// Each thread is a coroutine, and they take turns at each barrier.
#include <fenv.h>
#include <stddef.h>
#include <ucontext.h>

#define KERNEL(threads, resident) static void
#define INLINE static inline
#define SYNC barrier()
#define FENCE __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define EXCHANGE exchange
#define AT(type, ref, index, offset) (*(type*)checked(ref, ref + index + offset, sizeof(type)))
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __popc __builtin_popcount
#define opaque (int)
#define kept (unsigned)
#define expf __builtin_expf
#define fabsf __builtin_fabsf
#define floorf __builtin_floorf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define logf __builtin_logf
#define log1pf __builtin_log1pf
#define mma_f16 mma<true>
#define mma_tf32 mma<false>

constexpr unsigned kMostThreads = 256;

struct Buffer {
  char* start;
  size_t bytes;
  template <class T>
  operator T*() const {
    return (T*)start;
  }
};

// XLA's thread, which calls a kernel, flushes them.
struct KeepingDenormals {
  fenv_t before;
  KeepingDenormals() { fegetenv(&before), fesetenv(FE_DFL_ENV); }
  ~KeepingDenormals() { fesetenv(&before); }
};

static struct {
  unsigned x, y, z;
} threadIdx, blockIdx;
static const Buffer* buffers;
static int strays;  // accesses that are out of bounds or misaligned

static ucontext_t home, fibers[kMostThreads];
static void* paused[kMostThreads][5];
static unsigned board[kMostThreads][6], started, threads;

// `swapcontext` would make a system call at every turn.
[[gnu::noinline]] static void next_thread() {
  unsigned next = threadIdx.x = (threadIdx.x + 1) % threads;
  if (next < started) __builtin_longjmp(paused[next], 1);
  setcontext(&fibers[started++]);
}

[[gnu::noinline]] static void barrier() {
  if (!__builtin_setjmp(paused[threadIdx.x])) next_thread();
}

static void run_threads(unsigned count, void (*body)()) {
  static char stacks[kMostThreads][1 << 19];
  for (unsigned t = 0; t < count; t++) {
    getcontext(&fibers[t]);
    fibers[t].uc_stack.ss_sp = stacks[t], fibers[t].uc_stack.ss_size = sizeof stacks[t];
    fibers[t].uc_link = &home;
    makecontext(&fibers[t], body, 0);
  }
  threads = count, started = 1, threadIdx.x = 0, strays = 0;
  swapcontext(&home, &fibers[0]);
}

static void* checked(const void* ref, const void* at, size_t bytes) {
  alignas(16) static char nowhere[16];
  const Buffer* own = buffers;
  while (own->start != ref) own++;
  size_t offset = (const char*)at - own->start;
  if (offset % bytes == 0 && offset < own->bytes && offset + bytes <= own->bytes) return (void*)at;
  strays++;
  return nowhere;
}

INLINE float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
INLINE unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
INLINE int __float2int_rz(float x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x < -0x1p31f ? 0x80000000 : (int)x;
}
INLINE float from_half(unsigned short half) { return __builtin_bit_cast(_Float16, half); }
INLINE unsigned to_half(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
INLINE unsigned pair(unsigned short low, unsigned short high) { return low | (unsigned)high << 16; }
INLINE float __fdiv_rn(float a, float b) { return a / b; }
INLINE float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }

INLINE unsigned dp4a(unsigned a, unsigned b, unsigned total) {
  for (int shift = 0; shift < 32; shift += 8) total += (signed char)(a >> shift) * (signed char)(b >> shift);
  return total;
}

INLINE unsigned prmt(unsigned low, unsigned high, unsigned picks) {
  unsigned bytes = 0;
  for (int i = 0; i < 4; i++, picks >>= 4) {
    signed char byte = (picks & 4 ? high : low) >> 8 * (picks & 3);
    bytes |= ((picks & 8 ? byte >> 7 : byte) & 255u) << 8 * i;
  }
  return bytes;
}

template <class T>
static T exchange(T x, int lanes) {
  __builtin_memcpy(board[threadIdx.x], &x, sizeof x);
  barrier();
  __builtin_memcpy(&x, board[threadIdx.x ^ lanes], sizeof x);
  barrier();
  return x;
}

// The fragments of m16n8k16 in F16 and of m16n8k8 in TF32 lie alike, word for word.
template <bool is_half, class... Word>
static void mma(float* sums, Word... words) {
  unsigned own[] = {words...}, warp = threadIdx.x & ~31, lane = threadIdx.x & 31;
  __builtin_memcpy(board[threadIdx.x], own, sizeof own);
  barrier();
  for (int i = 0; i < 4; i++) {
    for (int k = 0; k < 8; k++) {
      unsigned a = board[warp + lane / 4 * 4 + k % 4][i / 2 + k / 4 * 2];
      unsigned b = board[warp + (lane % 4 * 2 + i % 2) * 4 + k % 4][4 + k / 4];
      sums[i] += is_half ? from_half(a) * from_half(b) + from_half(a >> 16) * from_half(b >> 16)
                         : __uint_as_float(a & ~0x1fff) * __uint_as_float(b & ~0x1fff);
    }
  }
  barrier();
}

// So do those of m16n8k32 in int8. The sums start from the last four words.
static void mma_s8(unsigned* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                   unsigned b1, auto... starts) {
  unsigned own[] = {a0, a1, a2, a3, b0, b1}, first[] = {starts...}, warp = threadIdx.x & ~31,
           lane = threadIdx.x & 31;
  __builtin_memcpy(board[threadIdx.x], own, sizeof own);
  barrier();
  for (int i = 0; i < 4; i++) {
    sums[i] = first[i];
    for (int k = 0; k < 8; k++) {
      sums[i] = dp4a(board[warp + lane / 4 * 4 + k % 4][i / 2 + k / 4 * 2],
                     board[warp + (lane % 4 * 2 + i % 2) * 4 + k % 4][4 + k / 4], sums[i]);
    }
  }
  barrier();
}

static void mma_s8(unsigned* sums, unsigned a0, unsigned a1, unsigned b, unsigned c0, unsigned c1,
                   unsigned c2, unsigned c3) {
  mma_s8(sums, a0, a1, 0, 0, b, 0, c0, c1, c2, c3);
}
