"""The ops: checks, registration and gradient formulas, written once above the back ends."""
