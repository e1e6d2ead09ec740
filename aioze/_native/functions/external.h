FUNCTION(zeDeviceGetExternalMemoryProperties, Device, 10, 0)
FUNCTION(zeMemGetAllocProperties, Mem, 4, 0)
