/* Files that live in memory, have no name, and vanish with their last descriptor and mapping.
 * The wheel runs on glibc 2.17, which has neither a function nor the constants for them. */
#pragma once
#include <fcntl.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MEMFD_CLOSES_ON_EXEC = 1, MEMFD_ALLOWS_SEALS = 2 };
enum { MEMFD_ADD_SEALS = 1033, MEMFD_GET_SEALS = 1034 };
enum { SEAL_SEALS = 1, SEAL_SHRINKING = 2, SEAL_GROWING = 4 };

/* Creates a file of `size` bytes, and returns its descriptor or -1. The size is sealed, so no
 * process can shrink the file and make another's mapping fault. */
static inline int create_memfd(const char *name, size_t size) {
    int file = (int)syscall(SYS_memfd_create, name, MEMFD_CLOSES_ON_EXEC | MEMFD_ALLOWS_SEALS);
    if (file < 0) return -1;
    if (!ftruncate(file, (off_t)size) &&
        !fcntl(file, MEMFD_ADD_SEALS, SEAL_SEALS | SEAL_SHRINKING | SEAL_GROWING))
        return file;
    close(file);
    return -1;
}

static inline bool is_memfd(int descriptor) {
    struct stat file;
    return fcntl(descriptor, MEMFD_GET_SEALS) >= 0 && !fstat(descriptor, &file) && !file.st_nlink;
}
