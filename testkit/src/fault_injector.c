/* Preloaded into a daemon under test. FAULT_CONTROL_FILE names a file of two integers that the test updates. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static struct { int64_t clock_offset, syncs_left; } *control;

__attribute__((constructor)) static void map_control_file(void) {
    int descriptor = open(getenv("FAULT_CONTROL_FILE"), O_RDWR | O_CLOEXEC);
    control = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME && control) time->tv_sec += __atomic_load_n(&control->clock_offset, __ATOMIC_SEQ_CST);
    return result;
}

static int sync_or_kill(long syscall_number, int descriptor) {
    if (__atomic_sub_fetch(&control->syncs_left, 1, __ATOMIC_SEQ_CST) == 0) kill(getpid(), SIGKILL);
    return syscall(syscall_number, descriptor);
}

int fsync(int descriptor) { return sync_or_kill(SYS_fsync, descriptor); }
int fdatasync(int descriptor) { return sync_or_kill(SYS_fdatasync, descriptor); }
