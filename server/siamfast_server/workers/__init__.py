"""Worker processes, which hold the sessions when one interpreter cannot saturate the device."""
