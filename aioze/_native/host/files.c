/* The pieces whose host side is a file. Only workers get here, since any of these calls may block. */
#include "state.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

/* It lies in the step's own copy of the program. */
static struct aioze_file *file_of(const struct aioze_phase *phase) {
    return (struct aioze_file *)(uintptr_t)tail_of(phase);
}

static const char *path_of(const struct aioze_file *file) { return (const char *)(file + 1); }

static struct failure fault(int number, const char *call) {
    return (struct failure){(ze_result_t)(AIOZE_FILE_FAULT + number), call, NULL};
}

/* Unlocks. Of several workers that open it at once the first wins, so all pieces use one file even
 * if the path is given to another meanwhile. */
static struct failure open_file(struct aioze_dispatcher *dispatcher,
                                const struct aioze_phase *phase) {
    struct aioze_file *file = file_of(phase);
    int mode = phase->flags & AIOZE_READS_FILE ? O_RDONLY : O_WRONLY | O_CREAT, opened;
    unlock(dispatcher);
    /* Opening a pipe would otherwise wait for its other end. */
    do opened = open(path_of(file), mode | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0666);
    while (opened < 0 && errno == EINTR);
    struct failure failure = opened < 0 ? fault(errno, "open") : (struct failure){0};
    lock(dispatcher);
    if (file->descriptor < 0) {
        file->descriptor = opened;
    } else if (opened >= 0) {
        unlock(dispatcher);
        close(opened);
        lock(dispatcher);
    }
    return failure;
}

/* Unlocked. */
static struct failure move_bytes(const struct piece *piece, int descriptor) {
    const struct aioze_phase *phase = piece->phase;
    bool reads = phase->flags & AIOZE_READS_FILE;
    uint64_t dst = phase->dst + piece->box.dst, src = phase->src + piece->box.src;
    char *memory = (char *)(is_staged(phase) ? piece->pinned : (uintptr_t)(reads ? dst : src));
    for (size_t done = 0, size = piece->box.width; done < size;) {
        ssize_t moved = reads ? pread(descriptor, memory + done, size - done, (off_t)(src + done))
                              : pwrite(descriptor, memory + done, size - done, (off_t)(dst + done));
        if (moved > 0) done += (size_t)moved;
        else if (!moved) return reads ? fault(0, "pread") : fault(ENOSPC, "pwrite");
        else if (errno != EINTR) return fault(errno, reads ? "pread" : "pwrite");
    }
    return (struct failure){0};
}

void copy_with_file(struct piece *piece) {
    struct step *step = piece->step;
    struct aioze_dispatcher *dispatcher = step->device->dispatcher;
    struct aioze_file *file = file_of(piece->phase);
    if (step->failure.result || step->is_lost) return;
    file->users++;
    struct failure failure = {0};
    if (file->descriptor < 0) failure = open_file(dispatcher, piece->phase);
    int descriptor = file->descriptor;
    if (!failure.result) {
        unlock(dispatcher);
        failure = move_bytes(piece, descriptor);
        lock(dispatcher);
    }
    if (failure.result) fail_step(step, failure);
    bool is_over = ++file->pieces_done == step->piece_count || step->failure.result;
    if (--file->users || !is_over || !*path_of(file) || (descriptor = file->descriptor) < 0) return;
    file->descriptor = -1;
    unlock(dispatcher);
    /* A network file system may tell of a failed write only now. */
    int number = close(descriptor) && errno != EINTR ? errno : 0;
    lock(dispatcher);
    if (number) fail_step(step, fault(number, "close"));
}

void forget_file(const struct aioze_phase *phase) {
    const struct aioze_file *file = file_of(phase);
    if (*path_of(file) && file->descriptor >= 0) close(file->descriptor);
}
