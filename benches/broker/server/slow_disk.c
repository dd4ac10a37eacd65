// Preloaded into one server. While its folder has a file named `slow-disk`, a sync takes 2 s more.

#include <sys/syscall.h>
#include <unistd.h>

static int sync_slowly(long call, int file) {
    if (access("slow-disk", F_OK) == 0) {
        sleep(2);
    }
    return syscall(call, file);
}

int fsync(int file) { return sync_slowly(SYS_fsync, file); }

int fdatasync(int file) { return sync_slowly(SYS_fdatasync, file); }
