"""The engines that run clients: inline, on Ray, or over a SuperLink. Each is a Flower `Grid`."""
