"""Arrays in, arrays out. Modules that use Numba are imported on first use."""
