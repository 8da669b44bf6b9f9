"""h5py opens its files in C, where Python's audit hooks do not see it."""

OPENING_FUNCTION, PATH_ARGUMENT = "make_fid", "name"
