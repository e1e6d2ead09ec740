/* Every function of ze.h, as FUNCTION(name, dispatch table, position in that table, minor version
 * of the API that brought it). Define FUNCTION, then include this file. */
#include "functions/devices.h"
#include "functions/images.h"
#include "functions/memory.h"
#include "functions/external.h"
#include "functions/programs.h"
#include "functions/commands.h"
