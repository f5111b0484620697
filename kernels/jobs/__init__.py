"""The Triton code. A job is a device function with its arguments, and one launch runs one or more jobs side by side.

Each job has a named tuple of arguments, the device function, and an `add_*` function that puts it into a launch. Plain
numbers and strings in the arguments become compile-time constants. Two habits of Triton shape the device code:

- It turns the constants of a tuple into tensors when the tuple is assigned to a variable, so these are only passed on.
- Version 3.6 cannot take the `len` of a tuple that holds a string or None anywhere.
"""
