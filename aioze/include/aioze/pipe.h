/* A kernel's end of an aioze.Pipe, for OpenCL C and CUDA C.
 *
 * A kernel takes the pipe as a parameter of the type aioze_pipe. `item` points at a variable of the
 * pipe's element type. Any number of work-items may make these calls at the same time.
 *
 *     bool aioze_pipe_try_write(pipe, item)                false if the pipe is full or closed
 *     bool aioze_pipe_write(pipe, item)                    waits for room; false if it is closed
 *     bool aioze_pipe_write_for(pipe, item, microseconds)  also false after about that long
 *     bool aioze_pipe_try_read(pipe, item)                 false if the pipe is empty
 *     bool aioze_pipe_read(pipe, item)                     waits; false if it is closed and empty
 *     bool aioze_pipe_read_for(pipe, item, microseconds)   also false after about that long
 *     void aioze_pipe_close(pipe)
 *     bool aioze_pipe_is_closed(pipe)
 *
 * Names that end in an underscore are internal. _memory/pipe_slots.py is the host's side of this
 * file, and explains the protocol. */
#ifndef AIOZE_PIPE_H
#define AIOZE_PIPE_H

#define aioze_pipe_try_write(p, item)                                                              \
    (aioze_pipe_put_(p, (const unsigned char *)(item), sizeof *(item)) == AIOZE_PIPE_DONE_)
#define aioze_pipe_write(p, item) aioze_pipe_write_for(p, item, ~(aioze_word_)0)
#define aioze_pipe_write_for(p, item, microseconds)                                                \
    aioze_pipe_keep_putting_(p, (const unsigned char *)(item), sizeof *(item), microseconds)

#define aioze_pipe_try_read(p, item)                                                               \
    (aioze_pipe_get_(p, (unsigned char *)(item), sizeof *(item)) == AIOZE_PIPE_DONE_)
#define aioze_pipe_read(p, item) aioze_pipe_read_for(p, item, ~(aioze_word_)0)
#define aioze_pipe_read_for(p, item, microseconds)                                                 \
    aioze_pipe_keep_getting_(p, (unsigned char *)(item), sizeof *(item), microseconds)

#ifdef __CUDACC__
#define AIOZE_PIPE_FUNCTION_ __device__ inline
#define AIOZE_PIPE_GLOBAL_
#define AIOZE_PIPE_ASM_ asm
#define AIOZE_PIPE_ADD_ atomicAdd
#define AIOZE_PIPE_OR_ atomicOr
typedef unsigned long long aioze_word_;
#else
#define AIOZE_PIPE_FUNCTION_ static inline __attribute__((unused))
#define AIOZE_PIPE_GLOBAL_ __global
#define AIOZE_PIPE_ASM_ __asm__
#define AIOZE_PIPE_ADD_ atomic_add
#define AIOZE_PIPE_OR_ atomic_or
typedef unsigned long aioze_word_;
#endif

#if defined(__CUDACC__) || defined(__NVPTX__) || defined(__NV_CL_C_VERSION)
#define AIOZE_PIPE_ON_NVIDIA_
#endif

/* The device's side of one pipe. It lies in device memory, since many devices have no atomics on
 * the host's. Counters and limits go in steps of two: their lowest bit says "closed". */
struct aioze_pipe_state {
    aioze_word_ host;    /* the address of the words in pinned memory */
    aioze_word_ glimpse; /* the time of the last read of the limit from there, and that limit */
    unsigned claims;     /* counts the tickets, and the attempts at one that are under way */
    unsigned tickets;    /* the next ticket */
    unsigned item_size, slot_mask, to_device, is_live;
};

typedef AIOZE_PIPE_GLOBAL_ struct aioze_pipe_state *aioze_pipe;
typedef volatile AIOZE_PIPE_GLOBAL_ aioze_word_ *aioze_words_;
typedef volatile AIOZE_PIPE_GLOBAL_ unsigned *aioze_counter_;

/* Indices of the words in pinned memory. */
enum { AIOZE_PIPE_LIMIT_ = 0, AIOZE_PIPE_END_ = 16, AIOZE_PIPE_FAULT_, AIOZE_PIPE_SLOTS_ = 32 };
/* The faults that a kernel reports to the host. */
enum { AIOZE_PIPE_WRONG_SIZE_ = 1, AIOZE_PIPE_WRONG_WAY_, AIOZE_PIPE_CANNOT_WAIT_ };
/* The outcomes of one attempt to read or write. */
enum { AIOZE_PIPE_DONE_, AIOZE_PIPE_NOT_YET_, AIOZE_PIPE_GIVE_UP_ };
/* How often a reader looks at a word of its item before it gives up. The host stores an item before
 * it raises the limit, so a few looks are enough. */
enum { AIOZE_PIPE_MOST_LOOKS_ = 1 << 20 };

#ifdef AIOZE_PIPE_ON_NVIDIA_

AIOZE_PIPE_FUNCTION_ aioze_word_ aioze_pipe_nanoseconds_(void) {
    aioze_word_ now;
    AIOZE_PIPE_ASM_ volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* Returns the value, in a way that the optimizer cannot see through. */
AIOZE_PIPE_FUNCTION_ int aioze_pipe_hide_(int value) {
    AIOZE_PIPE_ASM_ volatile("mov.b32 %0, %0;" : "+r"(value));
    return value;
}

/* Pauses, and returns the microseconds waited so far. The pauses grow, to keep waiting work-items
 * off the bus. */
AIOZE_PIPE_FUNCTION_ aioze_word_ aioze_pipe_pause_(aioze_word_ waited, aioze_word_ *began) {
    aioze_word_ now = aioze_pipe_nanoseconds_(), from = now;
    if (!*began) *began = now;
    while (now - from < (waited < 512 ? waited : 512) * 64) now = aioze_pipe_nanoseconds_();
    return now > *began ? (now - *began) / 1000 : waited;
}

/* Returns the host's limit. A read over the bus takes longer than all the rest of a call. So while
 * the last limit that was read still leaves room, it is used for up to 66 microseconds. */
AIOZE_PIPE_FUNCTION_ unsigned aioze_pipe_limit_(aioze_pipe p, unsigned claims) {
    aioze_word_ glimpse = *(aioze_words_)&p->glimpse;
    unsigned now = (unsigned)(aioze_pipe_nanoseconds_() >> 16), limit = (unsigned)glimpse;
    if ((unsigned)(glimpse >> 32) == now && (int)((limit & ~1u) - claims) > 0) return limit;
    limit = (unsigned)((aioze_words_)p->host)[AIOZE_PIPE_LIMIT_];
    aioze_word_ latest = (aioze_word_)now << 32 | limit;
    if (latest != glimpse) *(aioze_words_)&p->glimpse = latest;
    return limit;
}

#else

AIOZE_PIPE_FUNCTION_ int aioze_pipe_hide_(int value) {
    volatile int hidden = value;
    return hidden;
}

/* OpenCL C has no clock. This loop takes a processor about a microsecond. */
AIOZE_PIPE_FUNCTION_ aioze_word_ aioze_pipe_pause_(aioze_word_ waited, aioze_word_ *began) {
    (void)began;
    for (volatile int turn = 0; turn < 1000; turn++) {}
    return waited + 1;
}

AIOZE_PIPE_FUNCTION_ unsigned aioze_pipe_limit_(aioze_pipe p, unsigned claims) {
    (void)claims;
    return (unsigned)((aioze_words_)p->host)[AIOZE_PIPE_LIMIT_];
}

#endif

AIOZE_PIPE_FUNCTION_ bool aioze_pipe_is_closed(aioze_pipe p) {
    return (*(aioze_counter_)&p->tickets | ((aioze_words_)p->host)[AIOZE_PIPE_LIMIT_]) & 1;
}

AIOZE_PIPE_FUNCTION_ void aioze_pipe_close(aioze_pipe p) {
    unsigned tickets = AIOZE_PIPE_OR_(&p->tickets, 1u);
    if (!(tickets & 1)) ((aioze_words_)p->host)[AIOZE_PIPE_END_] = tickets | 1;
}

/* Tells the host what the kernel did wrong, and the size of the kernel's item. */
AIOZE_PIPE_FUNCTION_ int aioze_pipe_fault_(aioze_pipe p, unsigned fault, unsigned size) {
    ((aioze_words_)p->host)[AIOZE_PIPE_FAULT_] = (aioze_word_)fault << 32 | size;
    return AIOZE_PIPE_GIVE_UP_;
}

/* Tries once to draw a ticket, and returns the outcome. A work-item first raises `claims`, and
 * takes that back if it has passed the limit. Only a claim within the limit gets a ticket. So
 * tickets have no gaps, and no work-item waits for room while it holds one. */
AIOZE_PIPE_FUNCTION_ int aioze_pipe_claim_(aioze_pipe p, unsigned size, unsigned reads,
                                           unsigned *ticket) {
    if (p->to_device != reads) return aioze_pipe_fault_(p, AIOZE_PIPE_WRONG_WAY_, size);
    if (p->item_size != size) return aioze_pipe_fault_(p, AIOZE_PIPE_WRONG_SIZE_, size);
    unsigned claims = *(aioze_counter_)&p->claims, limit = aioze_pipe_limit_(p, claims);
    unsigned is_closed = limit & 1;
    if (is_closed && !reads) return AIOZE_PIPE_GIVE_UP_;
    limit -= is_closed;
    /* Without this first test, many failing claims at once could keep `claims` over the limit. */
    if ((int)(limit - claims) > 0) {
        if ((int)(limit - AIOZE_PIPE_ADD_(&p->claims, 2u)) > 0) {
            *ticket = AIOZE_PIPE_ADD_(&p->tickets, 2u);
            return *ticket & 1 ? AIOZE_PIPE_GIVE_UP_ : AIOZE_PIPE_DONE_;
        }
        AIOZE_PIPE_ADD_(&p->claims, 0u - 2u);
    }
    unsigned tickets = *(aioze_counter_)&p->tickets;
    bool is_over = (tickets & 1) || (is_closed && tickets == limit);
    return is_over ? AIOZE_PIPE_GIVE_UP_ : AIOZE_PIPE_NOT_YET_;
}

AIOZE_PIPE_FUNCTION_ aioze_words_ aioze_pipe_slot_(aioze_pipe p, unsigned size, unsigned ticket) {
    aioze_word_ slot = ticket >> 1 & p->slot_mask;
    return (aioze_words_)p->host + AIOZE_PIPE_SLOTS_ + slot * ((size + 3) / 4);
}

AIOZE_PIPE_FUNCTION_ int aioze_pipe_put_(aioze_pipe p, const unsigned char *item, unsigned size) {
    unsigned ticket = 0;
    int outcome = aioze_pipe_claim_(p, size, 0, &ticket);
    if (outcome != AIOZE_PIPE_DONE_) return outcome;
    aioze_words_ slot = aioze_pipe_slot_(p, size, ticket);
    for (unsigned at = 0; at < size; at += 4) {
        unsigned bytes = 0;
        for (unsigned i = 0; i < 4 && at + i < size; i++) bytes |= (unsigned)item[at + i] << 8 * i;
        slot[at / 4] = (aioze_word_)(ticket | 1) << 32 | bytes;
    }
    return AIOZE_PIPE_DONE_;
}

AIOZE_PIPE_FUNCTION_ int aioze_pipe_get_(aioze_pipe p, unsigned char *item, unsigned size) {
    unsigned ticket = 0;
    int outcome = aioze_pipe_claim_(p, size, 1, &ticket);
    if (outcome != AIOZE_PIPE_DONE_) return outcome;
    aioze_words_ slot = aioze_pipe_slot_(p, size, ticket);
    for (unsigned at = 0; at < size; at += 4) {
        aioze_word_ word = slot[at / 4];
        for (int looks = 0; word >> 32 != (ticket | 1); word = slot[at / 4])
            if (++looks > AIOZE_PIPE_MOST_LOOKS_) return AIOZE_PIPE_GIVE_UP_;
        for (unsigned i = 0; i < 4 && at + i < size; i++)
            item[at + i] = (unsigned char)(word >> 8 * i);
    }
    slot[0] = 0; /* This gives the slot back to the host. */
    return AIOZE_PIPE_DONE_;
}

/* The body of a function that repeats an attempt until it is done, fails or runs out of time.
 *
 * The outcome is hidden from the compiler, which would otherwise move the last attempt's stores
 * behind the loop. Work-items in lockstep leave the loop together, and some of them may be waiting
 * for those stores. */
#define AIOZE_PIPE_KEEP_TRYING_(attempt)                                                           \
    aioze_word_ waited = 0, began = 0;                                                             \
    int outcome;                                                                                   \
    do {                                                                                           \
        int latest = attempt(p, item, size);                                                       \
        if (latest == AIOZE_PIPE_NOT_YET_) {                                                       \
            if (waited >= microseconds) latest = AIOZE_PIPE_GIVE_UP_;                              \
            else if (p->is_live) waited = aioze_pipe_pause_(waited, &began);                       \
            else latest = aioze_pipe_fault_(p, AIOZE_PIPE_CANNOT_WAIT_, size);                     \
        }                                                                                          \
        outcome = aioze_pipe_hide_(latest);                                                        \
    } while (outcome == AIOZE_PIPE_NOT_YET_);                                                      \
    return outcome == AIOZE_PIPE_DONE_

AIOZE_PIPE_FUNCTION_ bool aioze_pipe_keep_putting_(aioze_pipe p, const unsigned char *item,
                                                   unsigned size, aioze_word_ microseconds) {
    AIOZE_PIPE_KEEP_TRYING_(aioze_pipe_put_);
}

AIOZE_PIPE_FUNCTION_ bool aioze_pipe_keep_getting_(aioze_pipe p, unsigned char *item, unsigned size,
                                                   aioze_word_ microseconds) {
    AIOZE_PIPE_KEEP_TRYING_(aioze_pipe_get_);
}

#endif
