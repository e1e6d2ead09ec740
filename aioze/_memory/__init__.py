"""Buffers and images, and the memory behind them. `allocation.py` is the place to start.

Who keeps memory alive:  Buffer --> Lease --> Claim --> Allocation --> Block

A device's own memory
    allocation       the chain above, and the indexes that find an allocation by address
    allocator        hands out allocations, and takes them back
    allocating       checks a request, and serves it at once from the cache
    budget, pool     the memory limit with its reservations; and the cache of blocks
    threads          where the driver's slow allocations and frees run
    task_claims      keeps a freed buffer usable inside a host task that was given it
    cycles           frees memory that only the traceback of its own failure keeps alive

What lies in memory
    buffer, image    the public classes
    region           shapes, strides and views
    layout           cuts a strided copy into boxes that an engine can move
    host, arrays     the region of a host array; and an array over a buffer
    elements, small_floats, image_descriptor, pipe_slots    formats of values, images and pipes

Other libraries, in this process
    export           gives a buffer's memory to a library
    offers           takes a library's array, as an `Offer` and then a `Loan`
    user_memory      a device's pins and loans: memory that it uses but did not allocate
    dlpack, cuda, sycl    the protocols and runtimes behind those

Other processes
    sharing          allocates memory that they can attach
    handles          `SharedHandle`, which stands for such memory or for a semaphore
    vouchers         takes a handle's file descriptor to a process that was sent only bytes
    semaphores       orders commands between processes
"""
