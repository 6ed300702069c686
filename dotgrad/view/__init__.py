"""What is visible of a result. Writers draw views and know nothing else."""
