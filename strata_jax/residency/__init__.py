"""Where each weight lies: on a device, in the expert cache, or in RAM with a repacked copy."""
