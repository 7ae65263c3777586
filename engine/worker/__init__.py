"""The disposable process that owns a device."""
