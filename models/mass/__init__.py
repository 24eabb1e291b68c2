"""Mass profiles, which deflect rays and add with `+`."""
