"""Every public op, layer, model, drop-in and command on shapes drawn from a seed, beside its fastest peer."""
