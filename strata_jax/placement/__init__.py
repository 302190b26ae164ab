"""What goes where: devices, the layer split, memory, and which experts are resident."""
