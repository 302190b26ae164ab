// Preloaded into a writer: once armed, the process stops before each call that can change a file.
// What is on the disk at that moment is what a kill would leave.

#include <dlfcn.h>
#include <signal.h>

extern "C" {

int armed = 0;

// No call has more than six arguments, and all of them fit in a register.
#define STOP_BEFORE(name)                                                     \
  long name##_stopping(long, long, long, long, long, long) __asm__(#name);    \
  long name##_stopping(long a, long b, long c, long d, long e, long f) {      \
    using Call = long (*)(long, long, long, long, long, long);                \
    static const Call real = reinterpret_cast<Call>(dlsym(RTLD_NEXT, #name)); \
    if (armed) raise(SIGSTOP);                                                \
    return real(a, b, c, d, e, f);                                            \
  }

STOP_BEFORE(open)
STOP_BEFORE(open64)
STOP_BEFORE(openat)
STOP_BEFORE(openat64)
STOP_BEFORE(write)
STOP_BEFORE(writev)
STOP_BEFORE(pwrite)
STOP_BEFORE(pwrite64)
STOP_BEFORE(ftruncate)
STOP_BEFORE(ftruncate64)
STOP_BEFORE(fsync)
STOP_BEFORE(flock)
STOP_BEFORE(close)
STOP_BEFORE(chmod)
STOP_BEFORE(mkdir)
STOP_BEFORE(mkdirat)
STOP_BEFORE(rename)
STOP_BEFORE(renameat)
STOP_BEFORE(renameat2)
STOP_BEFORE(link)
STOP_BEFORE(unlink)
STOP_BEFORE(unlinkat)
STOP_BEFORE(rmdir)
}
