"""`make gpu` runs every CUDA test and the measurements, on a machine with little but torch."""
