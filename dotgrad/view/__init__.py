"""What is visible of a figure. Writers draw views and know nothing else."""
