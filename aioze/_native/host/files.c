/* The pieces whose host side is a file. Only workers get here, since any of these calls may block. */
#include "state.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

/* The struct lies in the step's own copy of the program, so it may be changed. */
static struct aioze_file *file_of(const struct aioze_phase *phase) {
    return (struct aioze_file *)(uintptr_t)tail_of(phase);
}

static const char *path_of(const struct aioze_file *file) { return (const char *)(file + 1); }

/* Which bytes to swap after a read. It follows the path, at the next multiple of 8 bytes. Each part
 * of an item holds numbers of `width` bytes, in the other byte order. A read with parts is staged,
 * in pieces of whole items. */
struct swapping {
    uint64_t item_size, part_count;
    struct swapped_part {
        uint64_t offset, length, width;
    } parts[];
};

static const struct swapping *swapping_of(const struct aioze_file *file) {
    return (const struct swapping *)(const void *)(path_of(file) + (strlen(path_of(file)) | 7) + 1);
}

#define REVERSE_EACH(bits)                                                                         \
    for (uint##bits##_t number; at < end; at += sizeof number) {                                   \
        memcpy(&number, at, sizeof number);                                                        \
        number = __builtin_bswap##bits(number);                                                    \
        memcpy(at, &number, sizeof number);                                                        \
    }

static void reverse_numbers(char *at, size_t size, size_t width) {
    const char *end = at + size;
    if (width == 2) REVERSE_EACH(16)
    if (width == 4) REVERSE_EACH(32)
    if (width == 8) REVERSE_EACH(64)
    for (; at < end; at += width)
        for (char *low = at, *high = at + width - 1; low < high; low++, high--) {
            char byte = *low;
            *low = *high;
            *high = byte;
        }
}

static void swap_in_place(const struct swapping *swapping, char *memory, size_t size) {
    const struct swapped_part *parts = swapping->parts;
    if (swapping->part_count == 1 && parts->length == swapping->item_size)
        reverse_numbers(memory, size, parts->width);
    else if (swapping->part_count)
        for (char *item = memory; item < memory + size; item += swapping->item_size)
            for (uint64_t i = 0; i < swapping->part_count; i++)
                reverse_numbers(item + parts[i].offset, parts[i].length, parts[i].width);
}

static struct failure fault(int number, const char *call) {
    return (struct failure){(ze_result_t)(AIOZE_FILE_FAULT + number), call, NULL};
}

/* Unlocks. If several workers open the path at once, all take the first one's descriptor. So every
 * piece uses the same file, even if another file takes the path meanwhile. */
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

/* Unlocked. Reads or writes all of the piece's bytes. */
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
    swap_in_place(swapping_of(file_of(phase)), memory, piece->box.width);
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
    /* The last worker to leave closes a file that the step has opened. */
    descriptor = file->descriptor;
    if (--file->users || !is_over || !*path_of(file) || descriptor < 0) return;
    file->descriptor = -1;
    unlock(dispatcher);
    /* A network file system may tell of a failed write only now. */
    int number = close(descriptor) && errno != EINTR ? errno : 0;
    lock(dispatcher);
    if (number) fail_step(step, fault(number, "close"));
}

void close_leftover_file(const struct aioze_phase *phase) {
    const struct aioze_file *file = file_of(phase);
    if (*path_of(file) && file->descriptor >= 0) close(file->descriptor);
}
