/* A device's routes, lanes and staging, and its loss. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "state.h"

struct failure failure_of(const struct aioze_device *device, ze_result_t result, const char *call) {
    if (!result) return (struct failure){0};
    const struct aioze_api *api = device->api;
    const char *text = NULL;
    bool has_text = api->zeDriverGetLastErrorDescription &&
                    !api->zeDriverGetLastErrorDescription(device->driver, &text) && text;
    return (struct failure){result, call, has_text ? strdup(text) : NULL};
}

void fill_report(struct aioze_report *report, const struct failure *failure) {
    report->result = failure->result;
    report->call = failure->call;
    snprintf(report->description, sizeof report->description, "%s",
             failure->description ? failure->description : "");
}

struct aioze_device *aioze_device_new(struct aioze_dispatcher *dispatcher,
                                      const struct aioze_api *api, ze_driver_handle_t driver,
                                      ze_device_handle_t handle, ze_context_handle_t context,
                                      int timed) {
    struct aioze_device *device = malloc(sizeof *device);
    if (device)
        *device = (struct aioze_device){.dispatcher = dispatcher, .api = api, .driver = driver,
                                        .handle = handle, .context = context, .timed = timed};
    return device;
}

void aioze_device_attach(struct aioze_device *device) {
    lock(device->dispatcher);
    device->next = device->dispatcher->devices;
    device->dispatcher->devices = device;
    device->is_attached = true;
    unlock(device->dispatcher);
}

/* A device that is still being opened belongs to the opening thread, and its loop may be gone. */
static void lock_if_attached(struct aioze_device *device) {
    if (device->is_attached) lock(device->dispatcher);
}

static void leave_if_attached(struct aioze_device *device) {
    if (!device->is_attached) return;
    device->dispatcher->may_append = true;
    leave(device->dispatcher);
}

void lose_device(struct aioze_device *device, enum aioze_loss loss, struct failure failure) {
    struct aioze_dispatcher *dispatcher = device->dispatcher;
    if (device->loss) {
        free(failure.description);
        return;
    }
    device->loss = loss;
    device->failure = failure;
    dispatcher->has_device_news |= loss != AIOZE_LOST_BY_PYTHON;
    if (dispatcher->stopped) return; /* Its steps stay as they are, and may name freed devices. */
    for (uint32_t number = 0; number < dispatcher->step_room; number++) {
        struct step *step = dispatcher->steps[number];
        if (!step || step->state > AIOZE_STARTED || !involves(step, device)) continue;
        if (step->state == AIOZE_STARTED) lose_step(step);
        else return_step(step);
    }
}

void aioze_device_lose(struct aioze_device *device) {
    lock(device->dispatcher);
    lose_device(device, AIOZE_LOST_BY_PYTHON, (struct failure){0});
    poll_events(device->dispatcher);
    leave(device->dispatcher);
}

void aioze_device_recall(struct aioze_device *device) {
    struct aioze_dispatcher *dispatcher = device->dispatcher;
    lock(dispatcher);
    for (uint32_t number = 0; number < dispatcher->step_room; number++) {
        struct step *step = dispatcher->steps[number];
        if (step && step->device == device && step->state <= AIOZE_READY && step->may_be_recalled)
            return_step(step);
    }
    leave(dispatcher);
}

void aioze_device_report(struct aioze_device *device, struct aioze_report *report) {
    lock(device->dispatcher);
    report->state = device->loss;
    fill_report(report, &device->failure);
    unlock(device->dispatcher);
}

static bool has_running_steps(const struct aioze_device *device) {
    const struct aioze_dispatcher *dispatcher = device->dispatcher;
    for (uint32_t number = 0; number < dispatcher->step_room; number++) {
        const struct step *step = dispatcher->steps[number];
        if (step && step->state == AIOZE_STARTED && involves(step, device)) return true;
    }
    return false;
}

void aioze_device_detach(struct aioze_device *device) {
    struct aioze_dispatcher *dispatcher = device->dispatcher;
    lock(dispatcher);
    lose_device(device, AIOZE_LOST_BY_PYTHON, (struct failure){0});
    poll_events(dispatcher);
    while (!dispatcher->stopped && has_running_steps(device)) {
        const struct timespec pause = as_timespec(200 * MICROSECOND);
        leave(dispatcher);
        nanosleep(&pause, NULL);
        lock(dispatcher);
        poll_events(dispatcher);
    }
    /* Both roles walk the list of devices, and let go of the mutex on their way. */
    dispatcher->pausing++;
    wait_until_quiet(dispatcher);
    struct aioze_device **link = &dispatcher->devices;
    while (*link && *link != device) link = &(*link)->next;
    if (*link) *link = device->next;
    dispatcher->pausing--;
    dispatcher->may_append = true;
    leave(dispatcher);
}

#define FREE_ALL(first)                                                                            \
    for (__typeof__(first) item_ = (first), next_; item_; item_ = next_)                           \
        next_ = item_->next, free(item_)

void aioze_device_free(struct aioze_device *device) {
    for (struct aioze_route *route = device->routes; route; route = route->next) {
        /* Pieces are left only if the dispatcher was stopped in the middle of its work. */
        EACH_LANE(lane, route) {
            while (!is_empty(lane)) free(piece_at(lane, lane->head++));
            free_pieces(&lane->packed);
        }
        FREE_ALL(route->lanes);
    }
    FREE_ALL(device->routes);
    FREE_ALL(device->stagings);
    free(device->failure.description);
    free(device);
}

void aioze_borrow_kernels(struct aioze_device *device) {
    struct aioze_dispatcher *dispatcher = device->dispatcher;
    lock(dispatcher);
    device->borrowers++;
    /* A stopped dispatcher never makes the append that a worker was given. */
    while (device->kernels_are_borrowed ||
           (device->kernels_are_owned && !(dispatcher->stopped && is_quiet(dispatcher))))
        pthread_cond_wait(&dispatcher->quiet, &dispatcher->mutex);
    device->kernels_are_borrowed = true;
    unlock(dispatcher);
}

void aioze_return_kernels(struct aioze_device *device) {
    lock(device->dispatcher);
    device->borrowers--;
    device->kernels_are_borrowed = false;
    pthread_cond_broadcast(&device->dispatcher->quiet);
    leave_if_attached(device);
}

void init_route(struct aioze_route *route) {
    list_init(&route->ready);
    list_init(&route->first_only);
    for (int i = 0; i < TRANSFER_LINES; i++) list_init(&route->transfers[i]);
}

static int urgency(ze_command_queue_priority_t priority) {
    return (priority == ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH) -
           (priority == ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_LOW);
}

struct aioze_route *aioze_route_new(struct aioze_device *device, int computes,
                                    ze_command_queue_priority_t priority, uint32_t most_lanes) {
    struct aioze_route *route = malloc(sizeof *route);
    if (!route) return NULL;
    lock_if_attached(device);
    /* Routes are served in this order, in case all of a device's lists feed one engine. */
    struct aioze_route **link = &device->routes;
    while (*link && urgency((*link)->priority) >= urgency(priority)) link = &(*link)->next;
    *route = (struct aioze_route){.next = *link, .device = device, .computes = computes,
                                  .priority = priority, .most_lanes = most_lanes};
    init_route(route);
    *link = route;
    device->has_urgent_route |= priority == ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH;
    leave_if_attached(device);
    return route;
}

int aioze_route_add_lane(struct aioze_route *route, struct aioze_ring *ring, uint32_t depth,
                         uintptr_t strip, uint32_t strip_size, int32_t number) {
    struct lane *lane = malloc(sizeof *lane);
    if (!lane) return false;
    *lane = (struct lane){.route = route, .ring = ring, .number = number, .depth = depth,
                          .batches = ring->queue, .has_batch_room = true, .strip = strip,
                          .strip_size = strip_size};
    list_init(&lane->followers);
    list_init(&lane->packed);
    lock_if_attached(route->device);
    struct lane **link = &route->lanes;
    while (*link) link = &(*link)->next;
    *link = lane;
    route->lane_count++;
    route->wants_lane = false;
    leave_if_attached(route->device);
    return true;
}

int aioze_route_wants_lane(struct aioze_route *route) {
    lock(route->device->dispatcher);
    bool wants = route->wants_lane;
    unlock(route->device->dispatcher);
    return wants;
}

void aioze_route_stop_growing(struct aioze_route *route) {
    lock(route->device->dispatcher);
    route->lane_count = route->most_lanes;
    route->wants_lane = false;
    leave_if_attached(route->device);
}

struct aioze_staging *aioze_staging_new(struct aioze_device *device, uint32_t chunks) {
    struct aioze_staging *staging = malloc(sizeof *staging + chunks * sizeof *staging->free);
    if (!staging) return NULL;
    *staging = (struct aioze_staging){.next = device->stagings, .chunks = chunks};
    return device->stagings = staging;
}

void aioze_staging_fill(struct aioze_staging *staging, uintptr_t address, size_t chunk_size) {
    while (staging->free_count < staging->chunks) {
        staging->free[staging->free_count] = address + staging->free_count * chunk_size;
        staging->free_count++;
    }
}
