"""From a pass, which lists its launches once, to a function that makes them for any batch with little host time."""
