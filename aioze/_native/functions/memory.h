FUNCTION(zeMemAllocShared, Mem, 0, 0)
FUNCTION(zeMemAllocDevice, Mem, 1, 0)
FUNCTION(zeMemAllocHost, Mem, 2, 0)
FUNCTION(zeMemFree, Mem, 3, 0)
