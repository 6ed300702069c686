"""Guesses the arguments and inputs that the user did not give. `search.py` tries both."""
