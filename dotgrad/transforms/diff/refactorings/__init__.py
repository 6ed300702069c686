"""Changes of many ops that are one change to a person: adapters, fusion, routing, a new class.

Each is found before the graphs are matched, and its ops are taken out of both. Other changes are
then found as if nothing had happened there.
"""
