/* The part of the Level Zero API that aioze calls and its drivers implement.
 *
 * cffi reads the included files too, in this order, so they hold no macros. test_declarations.py
 * compares them with the real headers. A name from after API 1.4 has "since" in a comment on its
 * line, which tells that test that Debian's headers lack it. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
#include "ze/base.h"

#include "ze/devices.h"
#include "ze/memory.h"
#include "ze/external.h"
#include "ze/programs.h"
#include "ze/commands.h"
#include "ze/images.h"
#pragma GCC visibility pop
