/* Maps two pages for code and two for data at fixed addresses, and stops for its tracer to fill them. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/ptrace.h>

int main(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    if (mmap((void *)0x10000000, 2 * 4096, PROT_READ | PROT_WRITE | PROT_EXEC, flags, -1, 0) == MAP_FAILED) return 1;
    if (mmap((void *)0x20000000, 2 * 4096, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) return 1;
    ptrace(PTRACE_TRACEME, 0, 0, 0);
    return raise(SIGSTOP);
}
