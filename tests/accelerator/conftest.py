# Importing this registers a device with torch.
collect_ignore = ["sim.py"]
