"""Arguments and inputs that the user did not give. `search.py` has the principle of both."""
