"""From a model to steps. Nothing here touches a device."""
